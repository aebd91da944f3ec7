/* The rule for repeats. ranking/repeats.py has the definition. */
#pragma once

#include "common.h"

/* The catalogue by the logged rate of the primary behaviour. Both are NULL if nothing is replaced.
 */
typedef struct {
    const int64_t *items; /* (N,) best first. */
    const int64_t *ranks; /* (N,) */
} Queue;

/* Mark which of a user's K items are new, and replace the hidden repeats.

   `session` holds the `count` items that the session has shown before those of the history. */
INLINE int apply_repeat_rule(Queue queue, int64_t n_items, const int32_t *observation,
                             const int32_t *session, int64_t count, const int64_t *slate,
                             int64_t size, int64_t *shown, bool *is_new) {
    bool is_hidden[HISTORY];
    int32_t items[HISTORY];
    int64_t hidden = 0, ranks = 0;
    for (int64_t slot = 0; slot < size; slot++) {
        if (!is_index(slate[slot], n_items)) return BAD_INDEX;
        int32_t item = shown[slot] = items[slot] = slate[slot];
        bool is_visible = contains(observation + ITEMS, HISTORY, item);
        for (int64_t other = 0; other < slot; other++) is_visible |= items[other] == item;
        is_hidden[slot] = !is_visible && contains(session, count, item);
        is_new[slot] = !is_visible && !is_hidden[slot];
        if (is_hidden[slot] && queue.ranks) {
            if (!is_index(queue.ranks[item], n_items)) return BAD_INDEX;
            hidden++;
            ranks += queue.ranks[item];
        }
    }
    if (!hidden) return DONE;

    int64_t start = ranks / hidden, slot = 0;
    for (int64_t place = 0; place < n_items && hidden; place++) {
        int64_t item = queue.items[start + place < n_items ? start + place : n_items - 1 - place];
        if (!is_index(item, n_items)) return BAD_INDEX;
        if (contains(items, size, item) || contains(observation + ITEMS, HISTORY, item) ||
            contains(session, count, item))
            continue;
        while (!is_hidden[slot]) slot++;
        shown[slot] = item;
        is_new[slot++] = true;
        hidden--;
    }
    return DONE;
}
