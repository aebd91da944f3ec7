/* Each user's scores of a few items, and their gradients. ranking/scores.py has the definition. */
#define SHORT_VECTORS
#include "common.h"

typedef struct {
    const float *queries;   /* (B, D) */
    const float *vectors;   /* (N, D) */
    const int64_t *items;   /* (B, K) */
    float *scores;          /* (B, K), or the gradient in them. */
    float *query_gradient;  /* (B, D) zeros, or NULL if it is not wanted. */
    float *vector_gradient; /* (N, D) likewise. */
} Arrays;

typedef struct {
    int64_t users, n_items, width, size;
} Sizes;

EXPORT int item_scores(const Arrays *a, const Sizes *n) {
    for (int64_t user = 0, i = 0; user < n->users; user++)
        for (; i < (user + 1) * n->size; i++) {
            if (!is_index(a->items[i], n->n_items)) return BAD_INDEX;
            a->scores[i] =
                dot(a->queries + user * n->width, a->vectors + a->items[i] * n->width, n->width);
        }
    return DONE;
}

INLINE void add_multiple(float *total, float factor, const float *row, int64_t width) {
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) FLOATS(total + i) += factor * FLOATS(row + i);
    for (; i < width; i++) total[i] += factor * row[i];
}

EXPORT int item_score_gradients(const Arrays *a, const Sizes *n) {
    for (int64_t user = 0, i = 0; user < n->users; user++)
        for (; i < (user + 1) * n->size; i++) {
            if (!is_index(a->items[i], n->n_items)) return BAD_INDEX;
            int64_t query = user * n->width, vector = a->items[i] * n->width;
            if (a->query_gradient)
                add_multiple(a->query_gradient + query, a->scores[i], a->vectors + vector,
                             n->width);
            if (a->vector_gradient)
                add_multiple(a->vector_gradient + vector, a->scores[i], a->queries + query,
                             n->width);
        }
    return DONE;
}
