/* The dot products of a few users' queries with every item's vector. */
#pragma once

#include "common.h"

/* The vectors come as (N / PANEL, D, PANEL) panels, so that memory is read in order. The scores of
   GROUP users stay in the cache, and those of TILE users and two vectors of items in registers. */
enum { PANEL = 32, TILE = 6, GROUP = 12 };

/* Fill the first `users` rows of the (GROUP, columns) `scores`, and perhaps further rows. */
INLINE void multiply(const float *queries, int64_t users, const float *panels, int64_t width,
                     int64_t columns, float *scores) {
    const float *rows[GROUP];
    for (int user = 0; user < GROUP; user++)
        rows[user] = queries + smaller(user, users - 1) * width;
    for (int64_t column = 0; column < columns; column += 2 * LANES) {
        const float *items = panels + column / PANEL * PANEL * width + column % PANEL;
        for (int64_t first = 0; first < users; first += TILE) {
            floats left[TILE] = {0}, right[TILE] = {0};
            for (int64_t d = 0; d < width; d++) {
                floats a = FLOATS(items + d * PANEL), b = FLOATS(items + d * PANEL + LANES);
                for (int user = 0; user < TILE; user++) {
                    left[user] += a * rows[first + user][d];
                    right[user] += b * rows[first + user][d];
                }
            }
            for (int user = 0; user < TILE; user++) {
                float *row = scores + (first + user) * columns + column;
                FLOATS(row) = left[user];
                FLOATS(row + LANES) = right[user];
            }
        }
    }
}

/* A row of scores has whole blocks of this many columns. */
enum { BLOCK = 64 };

/* Put a value in the columns that a list names, other than PADDING. */
#define FILL_LISTED(row, n_items, list, length, value) \
    for (int64_t i = 0; i < (length); i++) {           \
        if (is_index((list)[i], n_items))              \
            (row)[(list)[i]] = (value);                \
        else if ((list)[i] != PADDING)                 \
            return BAD_INDEX;                          \
    }
