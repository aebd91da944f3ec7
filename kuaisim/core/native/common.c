#include "common.h"

EXPORT int vector_width(void) { return LANES; }
