/* The rule for repeats on its own, which every response model can use. */
#define SHORT_VECTORS
#include "repeats.h"

typedef struct {
    Queue queue;
    const int32_t *observations; /* (B, WIDTH + E) */
    const int64_t *slates;       /* (B, K) */
    int64_t *shown;              /* (B, K) */
    bool *is_new;                /* (B, K) */
} Arrays;

typedef struct {
    int64_t users, n_items, n_earlier, size;
} Sizes;

EXPORT int repeats(const Arrays *a, const Sizes *n) {
    if (n->size < 1 || n->size > HISTORY) return BAD_INDEX;
    for (int64_t user = 0, slot = 0; user < n->users; user++, slot += n->size) {
        const int32_t *observation = a->observations + user * (WIDTH + n->n_earlier);
        if (apply_repeat_rule(a->queue, n->n_items, observation, observation + WIDTH, n->n_earlier,
                              a->slates + slot, n->size, a->shown + slot, a->is_new + slot))
            return BAD_INDEX;
    }
    return DONE;
}
