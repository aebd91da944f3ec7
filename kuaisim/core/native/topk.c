/* Each user's best items. ranking/topk.py has the definition. */
#include <float.h>

#include "products.h"

typedef struct {
    const float *scores; /* (B, N), or the (B, D) queries if there are panels. */
    const float *panels;
    const int32_t *seen;     /* (B, S) items that get the lowest finite score. */
    const int64_t *excluded; /* (B, E) items that get minus infinity. */
    float *scratch;          /* (GROUP + 1, columns) */
    int64_t *top;            /* (B, K) */
} Arrays;

typedef struct {
    int64_t users, n_items, width, n_seen, n_excluded, size;
} Sizes;

/* A key is an integer that sorts as its float does, with NaN highest. */
typedef int32_t __attribute__((may_alias)) Key;
typedef union {
    float score;
    int32_t bits;
} Number;
enum { AT_ONCE = 4 * LANES, MAX_STRIDES = 256 };

INLINE int32_t flipped(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }
INLINE int32_t key_of(float score) { /* The sum turns -0 into 0. */
    return score != score ? INT32_MAX : flipped((Number){.score = score + 0.f}.bits);
}

/* Return a score that at least `size` of the scores reach, and few more.

   The columns are dealt into strides, and this is the `size`-th largest of the strides' maxima. */
static float floor_of(const float *scores, int64_t columns, int64_t size) {
    int64_t strides = rounded_up(2 * size, AT_ONCE);
    if (strides > MAX_STRIDES) return MINUS_INFINITY;
    float maxima[MAX_STRIDES];
    for (int64_t first = 0; first < strides; first += AT_ONCE) {
        floats best[4];
        for (int part = 0; part < 4; part++) best[part] = all(MINUS_INFINITY);
        for (int64_t column = first; column < columns; column += strides)
            for (int part = 0; part < 4; part++)
                best[part] = higher(FLOATS(scores + column + part * LANES), best[part]);
        for (int part = 0; part < 4; part++) FLOATS(maxima + first + part * LANES) = best[part];
    }
    floats floors = all(MINUS_INFINITY);
    for (int64_t first = 0; first < strides; first += AT_ONCE) {
        ints reaching[4] = {0};
        for (int64_t other = 0; other < strides; other++)
            for (int part = 0; part < 4; part++)
                reaching[part] -= maxima[other] >= FLOATS(maxima + first + part * LANES);
        for (int part = 0; part < 4; part++) {
            floats raised = higher(FLOATS(maxima + first + part * LANES), floors);
            floors = where(reaching[part] >= (int32_t)size, raised, floors);
        }
    }
    return highest(floors);
}

/* Write the columns of the `size` highest scores, the earlier one first in a tie. */
static void select_top(const float *scores, int64_t columns, int64_t size, Key *best,
                       int64_t *top) {
    float floor = floor_of(scores, columns, size);
    int64_t count = 0;
    ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = 1 << lane;
    for (int64_t first = 0; first < columns; first += AT_ONCE) {
        ints passes[4]; /* A NaN is below nothing, so it passes. */
        for (int part = 0; part < 4; part++)
            passes[part] = ~(FLOATS(scores + first + part * LANES) < floor);
        if (!any(passes[0] | passes[1] | passes[2] | passes[3])) continue;
        uint64_t found = 0;
        for (int part = 0; part < 4; part++)
            found |= (uint64_t)joined(passes[part] & bits) << part * LANES;
        for (; found; found &= found - 1) {
            int64_t column = first + __builtin_ctzll(found);
            int32_t key = key_of(scores[column]);
            if (count == size && key <= best[size - 1]) continue;
            int64_t place = count < size ? count++ : size - 1;
            for (; place && best[place - 1] < key; place--) {
                best[place] = best[place - 1];
                top[place] = top[place - 1];
            }
            best[place] = key;
            top[place] = column;
        }
        /* From now on only a higher score matters, however many are tied. */
        if (count == size && best[size - 1] < key_of(FLT_MAX)) {
            float next = (Number){.bits = flipped(best[size - 1] + 1)}.score;
            floor = next > floor ? next : floor;
        }
    }
}

EXPORT int top_items(const Arrays *a, const Sizes *n) {
    int64_t columns = rounded_up(n->n_items, BLOCK);
    if (n->size < 1 || n->size > n->n_items) return BAD_INDEX;
    for (int64_t user = 0; user < n->users; user++) {
        float *row = a->scratch;
        if (!a->panels) {
            __builtin_memcpy(row, a->scores + user * n->n_items, n->n_items * sizeof *row);
        } else if (user % GROUP) {
            row += user % GROUP * columns;
        } else {
            int64_t users = smaller(GROUP, n->users - user);
            multiply(a->scores + user * n->width, users, a->panels, n->width, columns, row);
        }
        FILL_LISTED(row, n->n_items, a->seen + user * n->n_seen, n->n_seen, -FLT_MAX)
        FILL_LISTED(row, n->n_items, a->excluded + user * n->n_excluded, n->n_excluded,
                    MINUS_INFINITY)
        for (int64_t i = n->n_items; i < columns; i++) row[i] = MINUS_INFINITY;
        Key *best = (Key *)a->scratch + GROUP * columns;
        select_top(row, columns, n->size, best, a->top + user * n->size);
    }
    return DONE;
}

typedef struct {
    const int32_t *items;  /* (B, L) */
    const int32_t *others; /* (B, M) */
    bool *found;           /* (B, L) */
} Lists;

typedef struct {
    int64_t users, n_items, n_others;
} Lengths;

/* ranking/item_lists.py has the definition. */
EXPORT int within(const Lists *a, const Lengths *n) {
    for (int64_t user = 0; user < n->users; user++)
        for (int64_t i = user * n->n_items; i < (user + 1) * n->n_items; i++)
            a->found[i] =
                n->n_others && contains(a->others + user * n->n_others, n->n_others, a->items[i]);
    return DONE;
}
