/* A 2x2 max pool and a ReLU, for a vector of outputs.
 *
 * The forward pass notes a *pick* for each output: the corner of the pool's window that won, or
 * DEAD where the ReLU gave zero. With the picks fixed, all that is left is a sparse product.
 */
#pragma once

#include "vector.h"

enum { DEAD = 4 };

/* Of 4 corners, or of 1 where there is no pool. As in torch, the first of equals wins, and NaN
 * beats everything. */
INLINE vector best_of(const vector *corners, const int count, const int rectified, whole *picks) {
    vector best = corners[0];
    wholes pick = {0};
    UNROLL for (int corner = 1; corner < count; corner++) {
        wholes wins = (corners[corner] > best) | (corners[corner] != corners[corner]);
        best = (vector)choose(wins, (wholes)corners[corner], (wholes)best);
        pick = choose(wins, (wholes){0} + corner, pick);
    }
    if (rectified) {
        wholes dead = best <= 0;
        best = only(~dead, best);
        pick |= dead & DEAD;
    }
    *(wholes *)picks = pick;
    return best;
}
