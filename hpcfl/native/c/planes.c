/* What BatchNorm and GroupNorm need of each *plane*, which is one channel of one image: its mean
 * and variance, and then a scale and a shift, perhaps with a pool and a ReLU.
 */
#include "pool.h"
#include "work.h"

/* The fields are those of `_Planes` in planes.py. All arrays are contiguous. */
typedef struct {
    long threads, planes, height, width, side, rectified; /* `side` is that of the pool's window. */
    real *x, *scale, *shift, *y;
    uint8_t *picks;
} Planes;

/* The sum of the differences from `centre`, or of their squares. */
INLINE real sum_about(const real *x, long count, real centre, const int squared) {
    vector sums[4] = {{0}};
    real rest = 0;
    long i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        UNROLLED(v, 4) {
            vector difference = AT(x + i + v * LANES) - centre;
            if (squared) difference *= difference;
            sums[v] += difference;
        }
    for (; i < count; i++) rest += squared ? (x[i] - centre) * (x[i] - centre) : x[i] - centre;
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) + rest;
}

static void to_moments(const void *job, long first, long last, Scratch *unused) {
    const Planes *p = job;
    for (long plane = first, pixels = p->height * p->width; plane < last; plane++) {
        p->shift[plane] = sum_about(p->x + plane * pixels, pixels, 0, 0) / pixels;
        p->scale[plane] = sum_about(p->x + plane * pixels, pixels, p->shift[plane], 1) / pixels;
    }
}

static void to_best(const void *job, long first, long last, Scratch *scratch) {
    const Planes *p = job;
    const long width = p->width, pixels = p->height * width, rectified = p->rectified;
    const long rows = p->height / p->side, columns = width / p->side, outputs = rows * columns;
    real *restrict scaled = TAKE(real, pixels + 2 * LANES), *restrict best =
                                                                TAKE(real, outputs + LANES);
    whole *restrict picks = TAKE(whole, outputs + LANES);
    for (long plane = first; plane < last; plane++) {
        const real *restrict x = p->x + plane * pixels, scale = p->scale[plane];
        const real shift = p->shift ? p->shift[plane] : 0;
        for (long i = 0; i < pixels; i++) scaled[i] = x[i] * scale + shift;
        if (p->side == 1) {
            for (long i = 0; i < pixels; i += LANES)
                AT(best + i) = best_of(&AT(scaled + i), 1, rectified, picks + i);
        } else {
            /* Lanes past the end of a row are overwritten by the rows that follow. */
            for (long i = 0; i < rows; i++) {
                for (long j = 0; j < columns; j += LANES) {
                    const real *top = scaled + 2 * (i * width + j), *bottom = top + width;
                    vector a = AT(top), b = AT(top + LANES), c = AT(bottom), d = AT(bottom + LANES);
                    vector corners[] = {even_lanes(a, b), odd_lanes(a, b), even_lanes(c, d),
                                        odd_lanes(c, d)};
                    AT(best + i * columns + j) =
                        best_of(corners, 4, rectified, picks + i * columns + j);
                }
            }
        }
        memcpy(p->y + plane * outputs, best, outputs * sizeof(real));
        uint8_t *restrict kept = p->picks + plane * outputs;
        for (long i = 0; i < outputs; i++) kept[i] = (uint8_t)picks[i];
    }
}

/* `value`, or zero if the pick is dead. A branch would be mispredicted half of the time. */
INLINE real unless_dead(uint8_t pick, real value) {
    union {
        real number;
        whole bits;
    } both = {value};
    both.bits &= -(whole)(pick < DEAD);
    return both.number;
}

typedef enum { TO_OUTPUTS, TO_INPUTS, TO_FACTORS } Direction;

INLINE void at_picks(const Planes *p, long first, long last, const Direction direction) {
    const long width = p->width, side = p->side, pixels = p->height * width;
    const long rows = p->height / side, columns = width / side,
               corners[] = {0, 1, width, width + 1};
    for (long plane = first; plane < last; plane++) {
        real *x = p->x + plane * pixels, *y = p->y + plane * rows * columns, products = 0, sum = 0;
        const uint8_t *picks = p->picks + plane * rows * columns;
        const real scale = direction == TO_FACTORS ? 0 : p->scale[plane];
        const real shift = direction == TO_OUTPUTS && p->shift ? p->shift[plane] : 0;
        if (direction == TO_INPUTS) memset(x, 0, pixels * sizeof(real));
        for (long i = 0; i < rows; i++) {
            real row_products = 0, row_sum = 0;
            for (long j = 0; j < columns; j++, y++, picks++) {
                real *picked = x + side * (i * width + j) + corners[*picks % 4];
                if (direction == TO_OUTPUTS) *y = unless_dead(*picks, *picked * scale + shift);
                if (direction == TO_INPUTS) *picked = unless_dead(*picks, *y * scale);
                if (direction == TO_FACTORS)
                    row_products += unless_dead(*picks, *y * *picked),
                        row_sum += unless_dead(*picks, *y);
            }
            products += row_products, sum += row_sum;
        }
        if (direction == TO_FACTORS) p->scale[plane] = products, p->shift[plane] = sum;
    }
}

static void to_outputs(const void *job, long first, long last, Scratch *unused) {
    at_picks(job, first, last, TO_OUTPUTS);
}
static void to_inputs(const void *job, long first, long last, Scratch *unused) {
    at_picks(job, first, last, TO_INPUTS);
}
static void to_factors(const void *job, long first, long last, Scratch *unused) {
    at_picks(job, first, last, TO_FACTORS);
}

/* Writes the means to `shift`, and the variances to `scale`. */
EXPORT int plane_moments(const Planes *p) {
    return share_work(to_moments, p, p->planes, p->threads);
}

/* Writes y and the picks. The other three keep those picks. */
EXPORT int scale_planes(const Planes *p) { return share_work(to_best, p, p->planes, p->threads); }
EXPORT int scale_at_picks(const Planes *p) {
    return share_work(to_outputs, p, p->planes, p->threads);
}
EXPORT int scale_input_gradient(const Planes *p) {
    return share_work(to_inputs, p, p->planes, p->threads);
}
EXPORT int scale_factor_gradients(const Planes *p) {
    return share_work(to_factors, p, p->planes, p->threads);
}
