/* What every kernel shares. The sources are compiled once for each instruction set. */
#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* The number of floats in a vector register. */
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
