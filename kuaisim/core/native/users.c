/* The users of the posterior model. envs/users.py and envs/base.py have the definition. */
#define SHORT_VECTORS
#include "repeats.h"
#include "rng.h"

/* A row of behaviours is padded with zeros to this length. */
enum { ROW = MAX_BEHAVIOURS };
/* The rows of `Model.link`. Then comes a row of offsets for each behaviour. */
enum { SCALES, LEVELS, EXEMPT_LEVELS, MATCH_SLOPES, POPULARITY_SLOPES, RHO, OFFSETS };

typedef struct {
    const float *means, *stds;                /* (U, T) */
    const float *items;                       /* (N, D + F) */
    const float *loadings;                    /* (T, ROW) */
    const float *link;                        /* (OFFSETS + F, ROW) */
    const int64_t *exclusions;                /* (X, 4), sorted by the later behaviour. */
    const float *user_factors, *item_factors; /* (U, M) and (N, M) */
    const float *popularity;                  /* (N,), or NULL if nothing is corrected. */
    const float *similarity;                  /* (N, S) */
} Model;

typedef struct {
    int64_t n_users, n_items, n_traits, n_tastes, behaviours, n_exclusions, n_factors, n_similarity;
    int64_t exempt; /* Bit f is set if behaviour f is drawn without the others' correction. */
    int64_t size, n_earlier;
} Shape;

static void draw_user(const Model *m, const Shape *n, int64_t user, uint64_t key, float *traits) {
    const float *means = m->means + user * n->n_traits, *stds = m->stds + user * n->n_traits;
    for (int64_t first = 0; first < n->n_traits; first += LANES) {
        floats normals = normal_quantiles(uniforms(key, FOR_USER, first));
        for (int64_t t = first; t < smaller(n->n_traits, first + LANES); t++)
            traits[t] = means[t] + stds[t] * normals[t - first];
    }
}

/* Turn the margins of a vector of items into their feedback codes. */
INLINE ints decide(const Model *m, const Shape *n, floats *margins) {
    const int64_t *exclusion = m->exclusions;
    int64_t left = n->n_exclusions;
    ints codes = {0};
    for (int64_t f = 0; f < n->behaviours; f++) {
        ints occurs = margins[f] > 0;
        for (; left && exclusion[2] == f; left--, exclusion += 4) {
            ints applies = (codes >> (exclusion[0] & 15) & 1) == (int32_t)exclusion[1];
            occurs = exclusion[3] ? occurs & ~applies : occurs | applies;
        }
        codes |= occurs & 1 << f;
        const float *offsets = m->link + (OFFSETS + f) * ROW;
        for (int64_t later = f + 1; later < n->behaviours; later++)
            margins[later] += (floats)(occurs & (ints)all(offsets[later]));
    }
    return codes;
}

/* Write the (LANES, ROW) scores that a user's traits give to these rows of the item table. */
INLINE void score(const Model *m, const Shape *n, const float *traits, const float **items,
                  float scores[LANES][ROW]) {
    for (int64_t f = 0; f < n->behaviours; f += LANES) {
        floats biases = {0}, totals[LANES];
        for (int64_t t = n->n_tastes; t < n->n_traits; t++)
            biases += FLOATS(m->loadings + t * ROW + f) * traits[t];
        for (int lane = 0; lane < LANES; lane++) totals[lane] = biases;
        for (int64_t t = 0; t < n->n_tastes; t++) {
            floats weights = FLOATS(m->loadings + t * ROW + f) * traits[t];
            for (int lane = 0; lane < LANES; lane++) totals[lane] += weights * items[lane][t];
        }
        for (int lane = 0; lane < LANES; lane++) FLOATS(scores[lane] + f) = totals[lane];
    }
}

/* Write each item's mean cosine with the rest of the slate. */
INLINE void similarities(const Model *m, const Shape *n, const int64_t *slate, float *means) {
    const int64_t width = n->n_similarity, size = n->size;
    floats totals[HISTORY];
    for (int64_t slot = 0; slot < size; slot++) totals[slot] = (floats){0};
    for (int64_t d = 0; d < width; d += LANES) {
        floats together = {0};
        for (int64_t slot = 0; slot < size; slot++)
            together += FLOATS(m->similarity + slate[slot] * width + d);
        for (int64_t slot = 0; slot < size; slot++) {
            floats own = FLOATS(m->similarity + slate[slot] * width + d);
            totals[slot] += (together - own) * own;
        }
    }
    for (int64_t slot = 0; slot < size; slot++)
        means[slot] = sum(totals[slot]) / larger(1, size - 1);
}

/* Draw a user's feedback codes, and clear the flag of each item that they skip.

   Each lane of a vector is one slot of the slate. `shifts` are (K, F), or NULL. */
static void respond(const Model *m, const Shape *n, int64_t user, const float *traits, uint64_t key,
                    const int64_t *slate, const float *shifts, bool *noticed, int32_t *codes) {
    const int64_t behaviours = n->behaviours;
    const float *link = m->link;
    float cosines[HISTORY];
    similarities(m, n, slate, cosines);
    for (int64_t first = 0; first < n->size; first += LANES) {
        const int64_t lanes = smaller(LANES, n->size - first);
        const float *items[LANES];
        float scores[LANES][ROW], logits[ROW][LANES], moves[ROW][LANES];
        float match[LANES] = {0}, popularity[LANES] = {0};
        int32_t noise[1 + ROW][LANES];
        for (int64_t lane = 0; lane < LANES; lane++)
            items[lane] =
                m->items + slate[first + smaller(lane, lanes - 1)] * (n->n_tastes + behaviours);
        score(m, n, traits, items, scores);
        for (int64_t f = 0; f < behaviours; f++) {
            FLOATS(logits[f]) = FLOATS(moves[f]) = (floats){0};
            INTS(noise[1 + f]) = (ints){0};
        }
        INTS(noise[0]) = (ints){0};
        for (int64_t lane = 0; lane < lanes; lane++) {
            int64_t slot = first + lane;
            noise[0][lane] = random_bits(key, FOR_FEEDBACK, slot * (1 + behaviours));
            for (int64_t f = 0; f < behaviours; f++) {
                noise[1 + f][lane] =
                    random_bits(key, FOR_FEEDBACK, slot * (1 + behaviours) + 1 + f);
                logits[f][lane] = scores[lane][f] + items[lane][n->n_tastes + f];
            }
            for (int64_t f = 0; shifts && f < behaviours; f++)
                moves[f][lane] = shifts[slot * behaviours + f];
            if (m->popularity) popularity[lane] = m->popularity[slate[slot]];
            if (n->n_factors)
                match[lane] = dot(m->user_factors + user * n->n_factors,
                                  m->item_factors + slate[slot] * n->n_factors, n->n_factors);
        }

        floats corrected[ROW], plain[ROW];
        for (int64_t f = 0; f < behaviours; f++) {
            floats uniform = scaled(INTS(noise[1 + f]));
            floats margins = logarithm((1 - uniform) / uniform) + FLOATS(moves[f]) +
                             FLOATS(logits[f]) * link[SCALES * ROW + f];
            plain[f] = margins + link[EXEMPT_LEVELS * ROW + f];
            corrected[f] = margins + link[LEVELS * ROW + f] +
                           FLOATS(match) * link[MATCH_SLOPES * ROW + f] +
                           FLOATS(popularity) * link[POPULARITY_SLOPES * ROW + f];
        }
        ints drawn = decide(m, n, corrected);
        if (n->exempt)
            drawn = where_ints((ints){0} + (int32_t)n->exempt, decide(m, n, plain), drawn);
        floats skipping = scaled(INTS(noise[0]));
        for (int64_t lane = 0; lane < lanes; lane++) {
            noticed[first + lane] &= skipping[lane] >= link[RHO * ROW] * cosines[first + lane];
            codes[first + lane] = drawn[lane] & -noticed[first + lane];
        }
    }
}

INLINE void unpack(const Shape *n, const int32_t *codes, float *feedback) {
    for (int64_t slot = 0; slot < n->size; slot++)
        for (int64_t f = 0; f < n->behaviours; f++) *feedback++ = codes[slot] >> f & 1;
}

/* Move a history on by a slate. The items that it pushes out join the `earlier` ones, in place. */
INLINE void append(const Shape *n, const int32_t *before, const int64_t *slate,
                   const int32_t *codes, int32_t *after, int32_t *earlier) {
    const int64_t size = n->size, leaving = smaller(size, n->n_earlier);
    if (leaving) {
        __builtin_memmove(earlier, earlier + leaving, 4 * (n->n_earlier - leaving));
        for (int64_t i = 0; i < leaving; i++)
            earlier[n->n_earlier - leaving + i] = before[ITEMS + size - leaving + i];
    }
    __builtin_memcpy(after, before, 4 * ITEMS);
    __builtin_memcpy(after + ITEMS, before + ITEMS + size, 4 * (2 * HISTORY - size));
    for (int64_t slot = 0; slot < size; slot++) {
        after[FEEDBACK - size + slot] = slate[slot];
        after[WIDTH - size + slot] = codes[slot];
    }
}

INLINE bool are_indices(const int64_t *values, int64_t count, int64_t limit) {
    bool is_outside = false;
    for (int64_t i = 0; i < count; i++) is_outside |= !is_index(values[i], limit);
    return !is_outside;
}

typedef struct {
    Model model;
    const int64_t *users; /* (B,) */
    const uint64_t *keys; /* (B,) */
    float *traits;        /* (B, T) */
} Draws;

typedef struct {
    Shape shape;
    int64_t rows;
} Batch;

EXPORT int draw_users(const Draws *a, const Batch *batch) {
    const Shape *n = &batch->shape;
    if (!are_indices(a->users, batch->rows, n->n_users)) return BAD_INDEX;
    for (int64_t row = 0; row < batch->rows; row++)
        draw_user(&a->model, n, a->users[row], a->keys[row], a->traits + row * n->n_traits);
    return DONE;
}

typedef struct {
    Model model;
    const int32_t *observations; /* (B, WIDTH) */
    const float *traits;         /* (B, T) */
    const uint64_t *keys;        /* (B,) */
    const int64_t *slates;       /* (B, K) */
    const float *shifts;         /* (B, K, F), or NULL. */
    bool *noticed;               /* (B, K) it holds which items can get feedback at first. */
    int32_t *earlier;            /* (B, E) */
    int32_t *next_observations;  /* (B, WIDTH) */
    float *feedback;             /* (B, K, F) */
} Showing;

EXPORT int show(const Showing *a, const Batch *batch) {
    const Shape *n = &batch->shape;
    if (!are_indices(a->slates, batch->rows * n->size, n->n_items)) return BAD_INDEX;
    for (int64_t row = 0, slot = 0; row < batch->rows; row++, slot += n->size) {
        const int32_t *observation = a->observations + row * WIDTH;
        const float *shifts = a->shifts ? a->shifts + slot * n->behaviours : NULL;
        int32_t codes[HISTORY];
        if (!is_index(observation[USER], n->n_users)) return BAD_INDEX;
        respond(&a->model, n, observation[USER], a->traits + row * n->n_traits, a->keys[row],
                a->slates + slot, shifts, a->noticed + slot, codes);
        unpack(n, codes, a->feedback + slot * n->behaviours);
        append(n, observation, a->slates + slot, codes, a->next_observations + row * WIDTH,
               a->earlier + row * n->n_earlier);
    }
    return DONE;
}

typedef struct {
    Model model;
    Queue queue;
    const int32_t *first_observations; /* (U, WIDTH) */
    const float *weights;              /* (F,) */
    const double *initial_temper; /* One number, or NULL if only `last_request` ends an episode. */
    /* The state, which changes in place. */
    const int64_t *order; /* (eligible,) */
    const uint64_t *seed_key;
    int64_t *episodes;
    uint64_t *keys;
    int32_t *observations, *earlier;
    float *traits;
    double *tempers;
    const int64_t *slates;
    /* The fields of a `Step`. */
    int32_t *next_observations;
    float *rewards;
    bool *terminated, *truncated;
    int32_t *final_observations;
    bool *active;
    int64_t *shown;
    float *feedback, *immediate_rewards;
    bool *session_ends;
    int64_t *return_days;
} Stepping;

typedef struct {
    Shape shape;
    int64_t rows, ignores_repeats, last_request, eligible;
} Task;

/* Take a whole step of the session or the listwise task, and replace the users who finish. */
EXPORT int step(const Stepping *a, const Task *task) {
    const Shape *n = &task->shape;
    if (!are_indices(a->slates, task->rows * n->size, n->n_items)) return BAD_INDEX;
    for (int64_t row = 0, slot = 0; row < task->rows; row++, slot += n->size) {
        int32_t *observation = a->observations + row * WIDTH,
                *earlier = a->earlier + row * n->n_earlier;
        int32_t *final = a->final_observations + row * WIDTH, codes[HISTORY];
        float *traits = a->traits + row * n->n_traits,
              *feedback = a->feedback + slot * n->behaviours;
        int64_t *shown = a->shown + slot;
        int64_t count = smaller(n->n_earlier, larger(0, observation[REQUEST] * n->size - HISTORY));
        bool is_new[HISTORY];
        if (!is_index(observation[USER], n->n_users)) return BAD_INDEX;
        if (!task->ignores_repeats) {
            for (int64_t i = 0; i < n->size; i++) shown[i] = a->slates[slot + i], is_new[i] = true;
        } else if (apply_repeat_rule(a->queue, n->n_items, observation,
                                     earlier + n->n_earlier - count, count, a->slates + slot,
                                     n->size, shown, is_new)) {
            return BAD_INDEX;
        }
        respond(&a->model, n, observation[USER], traits, a->keys[row], shown, NULL, is_new, codes);
        unpack(n, codes, feedback);
        append(n, observation, shown, codes, final, earlier);
        a->keys[row] += PER_REQUEST;
        final[REQUEST] = (uint32_t) final[REQUEST] + 1;

        float reward = 0;
        for (int64_t f = 0; f < n->behaviours; f++) {
            int32_t total = 0;
            for (int64_t i = 0; a->weights[f] && i < n->size; i++) total += codes[i] >> f & 1;
            reward += total * a->weights[f];
        }
        reward /= n->size;
        bool is_last = final[REQUEST] >= task->last_request, leaves = is_last;
        if (a->initial_temper) {
            a->tempers[row] += reward < 0 ? -2 : reward > 2 ? 0 : reward - 2;
            leaves = a->tempers[row] < 1 - 1e-4;
        }
        a->rewards[row] = a->immediate_rewards[row] = reward;
        a->terminated[row] = a->session_ends[row] = leaves;
        a->truncated[row] = is_last && !leaves;
        a->active[row] = true;
        a->return_days[row] = 0;

        const int32_t *next = final;
        if (leaves || is_last) {
            uint64_t episode = a->episodes[row] = (uint64_t)a->episodes[row] + task->rows;
            int64_t user = task->eligible ? a->order[episode % task->eligible] : PADDING;
            if (!is_index(user, n->n_users)) return BAD_INDEX;
            next = a->first_observations + user * WIDTH;
            a->keys[row] = episode * PER_EPISODE + *a->seed_key;
            draw_user(&a->model, n, user, a->keys[row], traits);
            if (a->initial_temper) a->tempers[row] = *a->initial_temper;
        }
        __builtin_memcpy(observation, next, 4 * WIDTH);
        __builtin_memcpy(a->next_observations + row * WIDTH, next, 4 * WIDTH);
    }
    return DONE;
}
