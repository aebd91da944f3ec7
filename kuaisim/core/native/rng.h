/* The counter-based random numbers. envs/rng.py has the definition. */
#pragma once

#include "common.h"

#define GOLDEN 0x9E3779B97F4A7C15u
#define PER_USE (((1ull << 16) + 1) * GOLDEN)
#define PER_REQUEST (((1ull << 19) + 9) * GOLDEN)
#define PER_EPISODE (((1ull << 32) + 1) * GOLDEN)

enum { FOR_FEEDBACK = 0, FOR_USER = 7 };

/* Return the 23 bits from which `scaled` makes a key's i-th number for one use. */
INLINE int32_t random_bits(uint64_t key, uint64_t use, uint64_t i) {
    int64_t bits = key + use * PER_USE + i * GOLDEN;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits >> 41;
}

INLINE floats scaled(ints bits) {
    return (__builtin_convertvector(bits, floats) + (0x1p22f + 0.5f)) * 0x1p-23f;
}

/* Return a key's uniform numbers from the `first` on. */
INLINE floats uniforms(uint64_t key, uint64_t use, uint64_t first) {
    ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = random_bits(key, use, first + lane);
    return scaled(bits);
}

/* The normal distribution's quantiles, by the polynomials for erfinv of Giles (2010). */
INLINE floats normal_quantiles(floats shares) {
    static const float middle[] = {2.81022636e-08f,  3.43273939e-07f, -3.5233877e-06f,
                                   -4.39150654e-06f, 0.00021858087f,  -0.00125372503f,
                                   -0.00417768164f,  0.246640727f,    1.50140941f};
    static const float tails[] = {-0.000200214257f, 0.000100950558f, 0.00134934322f,
                                  -0.00367342844f,  0.00573950773f,  -0.0076224613f,
                                  0.00943887047f,   1.00167406f,     2.83297682f};
    floats w = at_least(-logarithm(4 * shares * (1 - shares)), 0), roots, near = {0}, far = {0};
    for (int lane = 0; lane < LANES; lane++) roots[lane] = __builtin_sqrtf(w[lane]);
    for (int i = 0; i < 9; i++) {
        near = near * (w - 2.5f) + middle[i];
        far = far * (roots - 3) + tails[i];
    }
    return 1.41421356f * where(w < 5, near, far) * (2 * shares - 1);
}
