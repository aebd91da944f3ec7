/* The random numbers for PyTorch's parts of a step, such as scenarios and pools. */
#include "rng.h"

typedef struct {
    const uint64_t *keys; /* (B,) */
    float *numbers;       /* (B, count) */
} Arrays;

typedef struct {
    int64_t users, use, count;
} Sizes;

EXPORT int uniform(const Arrays *a, const Sizes *n) {
    for (int64_t user = 0; user < n->users; user++) {
        float *row = a->numbers + user * n->count;
        int64_t i = 0;
        for (; i + LANES <= n->count; i += LANES)
            FLOATS(row + i) = uniforms(a->keys[user], n->use, i);
        for (; i < n->count; i++) row[i] = scaled((ints){random_bits(a->keys[user], n->use, i)})[0];
    }
    return DONE;
}
