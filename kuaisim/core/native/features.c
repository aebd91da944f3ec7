/* The fixed features of observations. envs/features.py has the definitions. */
#define SHORT_VECTORS
#include "common.h"

enum { VECTOR = 32, PARTS = VECTOR / LANES, PRIOR_ITEMS = 3, TOPIC_COLUMNS = 6 };
#define LIMIT 10.f

/* Return the first place in the history that this session's requests have filled. */
INLINE int64_t session_start(const int32_t *observation, int64_t slate_size) {
    return HISTORY - smaller(HISTORY, larger(0, observation[REQUEST] * slate_size));
}

typedef struct {
    const int32_t *observations; /* (B, WIDTH) */
    const float *items;          /* (1 + N, item_width) each item's vector, and then its rates. */
    const int64_t *user_codes;   /* (U + 1, n_codes) */
    const float *scales;         /* (width,) */
    float *features;             /* (B, width) */
} Arrays;

typedef struct {
    int64_t rows, n_items, item_width, behaviours, primary, slate_size, n_users, n_codes, width;
} Sizes;

EXPORT int history_features(const Arrays *a, const Sizes *n) {
    const int64_t behaviours = n->behaviours, before_profile = 2 * VECTOR + 2 * behaviours + 4;
    ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = 1 << lane;
    for (int64_t row = 0; row < n->rows; row++) {
        const int32_t *observation = a->observations + row * WIDTH, *codes = observation + FEEDBACK;
        const float *items[HISTORY];
        float *out = a->features + row * n->width;
        int64_t length = 0, start = session_start(observation, n->slate_size);
        for (int place = 0; place < HISTORY; place++) {
            int64_t item = observation[ITEMS + place] + (int64_t)1;
            if (!is_index(item, 1 + n->n_items) || !is_index(codes[place], 1 << behaviours))
                return BAD_INDEX;
            items[place] = a->items + item * n->item_width;
            length += item > 0;
        }

        floats totals[PARTS] = {0}, weighted[PARTS] = {0};
        for (int place = 0; place < HISTORY; place++) {
            float residual = (codes[place] >> n->primary & 1) - items[place][VECTOR + n->primary];
            for (int part = 0; part < PARTS; part++) {
                floats vector = FLOATS(items[place] + part * LANES);
                totals[part] += vector;
                weighted[part] += vector * residual;
            }
        }
        float share = 1.f / (length + PRIOR_ITEMS);
        for (int part = 0; part < PARTS; part++) {
            FLOATS(out + part * LANES) = totals[part] * share;
            FLOATS(out + VECTOR + part * LANES) = weighted[part] * share;
        }
        for (int64_t first = 0; first < behaviours; first += LANES) {
            floats rates = {0};
            ints counts = {0}, in_session = {0};
            for (int place = 0; place < HISTORY; place++) {
                ints occurred = (codes[place] >> first & bits) != 0;
                rates += FLOATS(items[place] + VECTOR + first);
                counts -= occurred;
                in_session -= occurred & -(place >= start);
            }
            for (int64_t f = first; f < smaller(behaviours, first + LANES); f++) {
                out[2 * VECTOR + f] = (counts[f - first] - rates[f - first]) * share;
                out[2 * VECTOR + behaviours + f] = in_session[f - first];
            }
        }
        for (int i = 0; i < 3; i++) out[before_profile - 4 + i] = observation[REQUEST + i];
        out[before_profile - 1] = length;

        int64_t user = observation[USER] == PADDING ? n->n_users : observation[USER];
        if (!is_index(user, n->n_users + 1)) return BAD_INDEX;
        for (int64_t i = before_profile; i < n->width; i++) out[i] = 0;
        for (int64_t i = 0; i < n->n_codes; i++) {
            int64_t code = a->user_codes[user * n->n_codes + i];
            if (!is_index(code, 1 + n->width - before_profile)) return BAD_INDEX;
            if (code) out[before_profile + code - 1] = 1;
        }
        for (int64_t i = 0; i < n->width; i++) {
            float value = out[i] * a->scales[i];
            value = value > LIMIT ? LIMIT : value;
            out[i] = value < -LIMIT ? -LIMIT : value;
        }
    }
    return DONE;
}

typedef struct {
    const int32_t *observations; /* (B, WIDTH) */
    const int64_t *topics;       /* (N + 1,) the last is that of PADDING. */
    float *features;             /* (TOPIC_COLUMNS, B, n_topics) */
} TopicArrays;

typedef struct {
    int64_t rows, n_items, n_topics, primary, slate_size;
} TopicSizes;

EXPORT int topic_features(const TopicArrays *a, const TopicSizes *n) {
    const int64_t stride = n->rows * n->n_topics;
    for (int64_t i = 0; i < TOPIC_COLUMNS * stride; i++) a->features[i] = 0;
    for (int64_t row = 0; row < n->rows; row++) {
        const int32_t *observation = a->observations + row * WIDTH;
        float *out = a->features + row * n->n_topics, fading = 0.5f;
        int64_t start = session_start(observation, n->slate_size), left_in_slate = n->slate_size;
        for (int place = HISTORY - 1; place >= 0; place--) {
            int64_t item = observation[ITEMS + place];
            item = item == PADDING ? n->n_items : item;
            if (!is_index(item, n->n_items + 1) || !is_index(a->topics[item], n->n_topics))
                return BAD_INDEX;
            float *columns = out + a->topics[item];
            float click = observation[FEEDBACK + place] >> n->primary & 1;
            if (place < start) {
                columns[5 * stride] += click / 4;
                continue;
            }
            float in_last_slate = fading == 0.5f ? 0.5f : 0;
            columns[0] += in_last_slate;
            columns[stride] += fading;
            columns[2 * stride] += in_last_slate * click;
            columns[3 * stride] += fading * click;
            columns[4 * stride] += click / 4;
            if (!--left_in_slate) {
                left_in_slate = n->slate_size;
                fading /= 2;
            }
        }
    }
    return DONE;
}
