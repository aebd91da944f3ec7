/* What every kernel shares. The sources are compiled once for each instruction set.

   A kernel takes a struct of arrays and a struct of sizes, whose fields are in the order in which
   `call` is given them. Arrays are contiguous, and an empty one is NULL. Python checks their
   shapes, and the kernel checks every index that it reads from them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define MINUS_INFINITY (-__builtin_inff())

enum { DONE, BAD_INDEX };

/* The columns of an observation, as in simulator/observation.py. */
enum { USER, REQUEST, SESSION, GAP, ITEMS };
enum { HISTORY = 50, FEEDBACK = ITEMS + HISTORY, WIDTH = FEEDBACK + HISTORY, PADDING = -1 };
enum { MAX_BEHAVIOURS = 16 };

/* The number of floats in a vector. A file whose rows are short defines SHORT_VECTORS. */
#if defined(__AVX512F__) && !defined(SHORT_VECTORS)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
/* These read and write an array at any offset, as in `FLOATS(row + i) = x`. */
typedef floats unaligned_floats __attribute__((aligned(4), may_alias));
typedef ints unaligned_ints __attribute__((aligned(4), may_alias));
#define FLOATS(address) (*(unaligned_floats *)(address))
#define INTS(address) (*(unaligned_ints *)(address))

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t rounded_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }
INLINE bool is_index(int64_t index, int64_t count) { return (uint64_t)index < (uint64_t)count; }

INLINE floats all(float value) { return value - (floats){0}; }

/* A comparison of vectors gives a mask, with -1 in each lane where it holds and 0 elsewhere. */
INLINE ints where_ints(ints mask, ints yes, ints no) { return (mask & yes) | (~mask & no); }
INLINE floats where(ints mask, floats yes, floats no) {
    return (floats)where_ints(mask, (ints)yes, (ints)no);
}

/* Return the bits that are set in any lane. */
INLINE int32_t joined(ints values) {
#if __has_builtin(__builtin_reduce_or)
    return __builtin_reduce_or(values);
#else
    int32_t bits = 0;
    for (int lane = 0; lane < LANES; lane++) bits |= values[lane];
    return bits;
#endif
}

INLINE bool any(ints mask) { return joined(mask) < 0; }

/* It ignores a NaN in `next`. */
INLINE floats higher(floats next, floats best) { return where(next > best, next, best); }

INLINE float highest(floats values) {
    float best = values[0];
    for (int lane = 1; lane < LANES; lane++) best = values[lane] > best ? values[lane] : best;
    return best;
}

/* As in PyTorch, a NaN stays a NaN. */
INLINE floats at_least(floats values, float low) { return higher(all(low), values); }

INLINE float sum(floats values) {
    typedef float four __attribute__((vector_size(16)));
    union {
        floats whole;
        four parts[LANES / 4];
    } split = {values};
    four total = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) total += split.parts[part];
    return (total[0] + total[2]) + (total[1] + total[3]);
}

INLINE float dot(const float *a, const float *b, int64_t width) {
    floats products = {0};
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) products += FLOATS(a + i) * FLOATS(b + i);
    float total = sum(products);
    for (; i < width; i++) total += a[i] * b[i];
    return total;
}

INLINE bool contains(const int32_t *list, int64_t length, int32_t value) {
    if (length < LANES) {
        bool found = false;
        for (int64_t i = 0; i < length; i++) found |= list[i] == value;
        return found;
    }
    ints found = INTS(list + length - LANES) == value;
    for (int64_t i = 0; i + LANES < length; i += LANES) found |= INTS(list + i) == value;
    return any(found);
}

/* The logarithm of positive, normal floats, by the series of atanh. */
INLINE floats logarithm(floats values) {
    const int32_t root_of_half = 0x3f3504f3;
    ints bits = (ints)values - root_of_half;
    floats mantissas = (floats)((bits & 0x7fffff) + root_of_half);
    floats s = (mantissas - 1) / (mantissas + 1), q = s * s;
    floats series = 2 + q * (2 / 3.f + q * (2 / 5.f + q * (2 / 7.f + q * (2 / 9.f))));
    return s * series + __builtin_convertvector(bits >> 23, floats) * 0.69314718f;
}

/* The exponential of floats between -80 and 80: a whole power of two, times a fitted polynomial. */
INLINE floats exponential(floats values) {
    typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
    const float rounder = 0x1.8p23f,
                log2e = 1.44269504f; /* A sum with the first is a whole number. */
    floats shifted = values * log2e + rounder, r = values * log2e - (shifted - rounder);
    floats tail = 5.55035706e-02f + r * (9.66638334e-03f + r * 1.33908865e-03f);
    return (floats)((bits)(1 + r * (6.93147188e-01f + r * (2.40223488e-01f + r * tail))) +
                    ((bits)shifted << 23));
}
