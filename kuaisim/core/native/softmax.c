/* Draws from each user's softmax over the items. algorithms/common/softmax.py has the definition.
 */
#include "products.h"

typedef struct {
    const float *queries; /* (B, D) */
    const float *panels;
    const int32_t *seen;  /* (B, S) items that are drawn only when no other is left. */
    const int64_t *taken; /* (B, E) items that are never drawn. */
    const bool *allowed;  /* (B, N), or NULL if every item is. */
    const float *noise;   /* (B, 2, K + M) */
    float *scratch;       /* (GROUP + 2, columns) */
    int64_t *items;       /* (B, K) draws without replacement. */
    float *log_rest;      /* (B,) */
    int64_t *negatives;   /* (B, M) independent draws from the rest. */
} Arrays;

typedef struct {
    int64_t users, n_items, width, n_seen, n_taken, size, n_negatives;
} Sizes;

#define EXCLUDED -1e4f
#define LOWEST_LOGIT -46.f
#define SEEN_WEIGHT 1e-30f

INLINE float block_sum(const float *weights) {
    floats total = {0};
    for (int i = 0; i < BLOCK; i += LANES) total += FLOATS(weights + i);
    return sum(total);
}

/* Return the first place where the running total reaches the target, and so never a weight of 0. */
INLINE int64_t search(const float *weights, int64_t count, float target) {
    float total = 0;
    int64_t place = 0, last = count - 1;
    for (; place + LANES < count; place += LANES) {
        float next = total + sum(FLOATS(weights + place));
        if (next >= target && next > 0) break;
        total = next;
    }
    for (; place < count; place++) {
        total += weights[place];
        if (total >= target && total > 0) return place;
    }
    while (last && weights[last] == 0) last--; /* Rounding left the total below the target. */
    return last;
}

INLINE float total_of(const float *sums, int64_t blocks) {
    floats totals = {0};
    for (int64_t i = 0; i < blocks; i += LANES) totals += FLOATS(sums + i);
    return sum(totals);
}

static void weigh(const float *logits, int64_t columns, float *weights) {
    floats best[4] = {FLOATS(logits), FLOATS(logits), FLOATS(logits), FLOATS(logits)};
    for (int64_t i = 0; i < columns; i += 4 * LANES)
        for (int part = 0; part < 4; part++)
            best[part] = higher(FLOATS(logits + i + part * LANES), best[part]);
    float top = highest(higher(higher(best[0], best[1]), higher(best[2], best[3])));
    for (int64_t i = 0; i < columns; i += LANES)
        FLOATS(weights + i) = exponential(at_least(FLOATS(logits + i) - top, LOWEST_LOGIT));
}

/* Draw with replacement. These draws do not depend on each other, so each lane makes one. */
static void draw_negatives(const float *weights, const float *sums, int64_t blocks,
                           const float *of_blocks, const float *of_columns, int64_t count,
                           int64_t n_items, int64_t *negatives) {
    float total = total_of(sums, blocks);
    for (int64_t first = 0; first < count; first += LANES) {
        floats targets, totals = {0};
        ints chosen = {0}, places = {0};
        for (int lane = 0; lane < LANES; lane++)
            targets[lane] = (1 - of_blocks[smaller(first + lane, count - 1)]) * total;
        for (int32_t block = 0; block < blocks; block++) {
            chosen =
                where_ints((totals < targets) & (all(sums[block]) > 0), (ints){0} + block, chosen);
            totals += sums[block];
        }
        const float *members[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            members[lane] = weights + chosen[lane] * BLOCK;
            targets[lane] = (1 - of_columns[smaller(first + lane, count - 1)]) * sums[chosen[lane]];
        }
        totals = (floats){0};
        for (int32_t place = 0; place < BLOCK; place++) {
            floats own;
            for (int lane = 0; lane < LANES; lane++) own[lane] = members[lane][place];
            places = where_ints((totals < targets) & (own > 0), (ints){0} + place, places);
            totals += own;
        }
        for (int lane = 0; lane < smaller(LANES, count - first); lane++)
            negatives[first + lane] = smaller(chosen[lane] * BLOCK + places[lane], n_items - 1);
    }
}

static int draw_for(const Arrays *a, const Sizes *n, int64_t user, float *logits) {
    int64_t columns = rounded_up(n->n_items, BLOCK), blocks = columns / BLOCK;
    float *weights = a->scratch + GROUP * columns, *sums = weights + columns;
    const int32_t *seen = a->seen + user * n->n_seen;
    const int64_t *taken = a->taken + user * n->n_taken;
    const bool *allowed = a->allowed ? a->allowed + user * n->n_items : NULL;

    FILL_LISTED(logits, n->n_items, seen, n->n_seen, EXCLUDED)
    FILL_LISTED(logits, n->n_items, taken, n->n_taken, EXCLUDED)
    for (int64_t i = 0; allowed && i < n->n_items; i++)
        logits[i] = allowed[i] ? logits[i] : 2 * EXCLUDED;
    for (int64_t i = n->n_items; i < columns; i++) logits[i] = 2 * EXCLUDED;
    weigh(logits, columns, weights);
    FILL_LISTED(weights, n->n_items, seen, n->n_seen, SEEN_WEIGHT)
    FILL_LISTED(weights, n->n_items, taken, n->n_taken, 0)
    for (int64_t i = 0; allowed && i < n->n_items; i++) weights[i] = allowed[i] ? weights[i] : 0;
    for (int64_t i = n->n_items; i < columns; i++) weights[i] = 0;
    for (int64_t block = 0; block < rounded_up(blocks, LANES); block++)
        sums[block] = block < blocks ? block_sum(weights + block * BLOCK) : 0;

    int64_t draws = n->size + n->n_negatives;
    const float *noise = a->noise + user * 2 * draws;
    float total = total_of(sums, blocks), log_unit = 0;
    for (int64_t draw = 0; draw < n->size; draw++) {
        int64_t block = search(sums, blocks, (1 - noise[draw]) * total);
        float *members = weights + block * BLOCK;
        int64_t column =
            block * BLOCK + search(members, BLOCK, (1 - noise[draws + draw]) * sums[block]);
        a->items[user * n->size + draw] = smaller(column, n->n_items - 1);
        if (!draw) log_unit = logits[column] - logarithm(all(weights[column]))[0];
        weights[column] = 0;
        sums[block] = block_sum(members);
        total = total_of(sums, blocks);
    }
    draw_negatives(weights, sums, blocks, noise + n->size, noise + draws + n->size, n->n_negatives,
                   n->n_items, a->negatives + user * n->n_negatives);
    float log_left = logarithm(at_least(all(total), SEEN_WEIGHT))[0];
    a->log_rest[user] = total == total ? log_unit + log_left : total;
    return DONE;
}

EXPORT int softmax_draws(const Arrays *a, const Sizes *n) {
    int64_t columns = rounded_up(n->n_items, BLOCK);
    if (n->n_items < 1) return BAD_INDEX;
    for (int64_t user = 0; user < n->users; user++) {
        if (user % GROUP == 0) {
            int64_t users = smaller(GROUP, n->users - user);
            multiply(a->queries + user * n->width, users, a->panels, n->width, columns, a->scratch);
        }
        if (draw_for(a, n, user, a->scratch + user % GROUP * columns)) return BAD_INDEX;
    }
    return DONE;
}
