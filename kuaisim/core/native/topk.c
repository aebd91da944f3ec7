/* Each user's best items. ranking/topk.py has the definition. */
#include <float.h>

#include "products.h"

typedef struct {
    const float *scores;   /* (B, N), or the (B, D) queries if there are panels. */
    const float *panels;
    const int32_t *seen;     /* (B, S) items that get the lowest finite score. */
    const int32_t *excluded; /* (B, E) items that get minus infinity. */
    float *scratch;          /* (GROUP + 1, columns) */
    int64_t *top;            /* (B, K) */
} Arrays;

typedef struct {
    int64_t users, n_items, width, n_seen, n_excluded, size;
} Sizes;

/* A key is an integer that sorts as its float does, with NaN first. It overwrites that float. */
typedef int32_t __attribute__((may_alias)) Key;
enum { MAX_STRIDES = 4 * BLOCK };

INLINE ints keys_of(floats scores) {
    ints bits = (ints)(scores + 0.f);  /* The sum turns -0 into 0. */
    return where_ints(scores != scores, (ints){0} + INT32_MAX, bits ^ (bits >> 31 & INT32_MAX));
}

/* Return a key that at least `size` of the keys reach, and few more.

   The columns are dealt into strides, and this is the `size`-th largest of the strides' maxima. */
static int32_t floor_of(const Key *keys, int64_t columns, int64_t size) {
    int64_t strides = rounded_up(2 * size, BLOCK);
    if (strides > MAX_STRIDES || strides > columns) return INT32_MIN;
    int32_t maxima[MAX_STRIDES];
    for (int64_t first = 0; first < strides; first += 4 * LANES) {
        ints best[4];
        for (int part = 0; part < 4; part++) best[part] = INTS(keys + first + part * LANES);
        for (int64_t column = first + strides; column < columns; column += strides)
            for (int part = 0; part < 4; part++) {
                ints next = INTS(keys + column + part * LANES);
                best[part] = where_ints(next > best[part], next, best[part]);
            }
        for (int part = 0; part < 4; part++) INTS(maxima + first + part * LANES) = best[part];
    }
    int32_t floor = INT32_MIN;
    for (int64_t first = 0; first < strides; first += LANES) {
        ints own = INTS(maxima + first), below = {0};
        for (int64_t other = 0; other < strides; other++) below -= own > maxima[other];
        own = where_ints(below <= (int32_t)(strides - size), own, (ints){0} + INT32_MIN);
        for (int lane = 0; lane < LANES; lane++) floor = own[lane] > floor ? own[lane] : floor;
    }
    return floor;
}

/* Write the columns of the `size` largest keys, the earlier one first in a tie. */
static void select_top(const Key *keys, int64_t columns, int64_t size, Key *best, int64_t *top) {
    int32_t floor = floor_of(keys, columns, size);
    int32_t bar = floor == INT32_MIN ? floor : floor - 1;
    int64_t count = 0;
    for (int64_t first = 0; first < columns; first += 4 * LANES) {
        ints passes = {0};
        for (int part = 0; part < 4; part++) passes |= INTS(keys + first + part * LANES) > bar;
        if (!any(passes)) continue;
        int32_t found[4 * LANES], n_found = 0;
        for (int32_t i = 0; i < 4 * LANES; i++) {
            found[n_found] = i;
            n_found += keys[first + i] > bar;
        }
        for (int32_t i = 0; i < n_found; i++) {
            int32_t key = keys[first + found[i]];
            if (key <= bar) continue;
            int64_t place = count < size ? count++ : size - 1;
            for (; place && best[place - 1] < key; place--) {
                best[place] = best[place - 1];
                top[place] = top[place - 1];
            }
            best[place] = key;
            top[place] = first + found[i];
            if (count == size) bar = best[size - 1];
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
                    -__builtin_inff())
        Key *keys = (Key *)row;
        for (int64_t i = 0; i < n->n_items; i += LANES) INTS(keys + i) = keys_of(FLOATS(row + i));
        for (int64_t i = n->n_items; i < columns; i++) keys[i] = INT32_MIN;
        Key *best = (Key *)a->scratch + GROUP * columns;
        select_top(keys, columns, n->size, best, a->top + user * n->size);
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
            a->found[i] = n->n_others && contains(a->others + user * n->n_others, n->n_others, a->items[i]);
    return DONE;
}
