/* One LSTM or GRU layer in one direction, forwards and backwards.
 *
 * A client goes through all its positions before the next one starts, so that its weights stay in
 * the cache. Each step of a whole stack would read every client's from memory.
 */
#include "matrices.h"

/* The fields are those of `_Sweep` in recurrent.py. A gate is `width` numbers wide. An LSTM has
 * four in torch's order, and a GRU three. */
typedef struct {
    long threads, clients, positions, samples, width, count_of_gates;
    const real *weight; /* [clients, gates * width, width] */
    long weight_client;
    const real *bias;       /* [clients, gates * width]. May be NULL. */
    const real *inputs;     /* [clients, positions, samples, gates * width], with their own bias */
    const uint8_t *counted; /* [clients, positions, samples]: 0 keeps the state. May be NULL. */
    real *hidden, *cell;    /* [clients, 1 + positions, samples, width]. A GRU has no cell. */
    real *gates; /* [clients, positions, samples, 4 * width]. A GRU's last is its third product. */
    const real *d_outputs;       /* [clients, positions, samples, width] */
    real *d_inputs, *d_products; /* As `inputs`. An LSTM's are one array. */
    real *d_hidden, *d_cell;     /* [clients, samples, width]: at the end, and then at the start */
} Sweep;

#if REAL_BITS == 32
enum { MANTISSA = 23, EXPONENT_OF_ONE = 127, TERMS = 7, LARGEST = 80 };
#else
enum { MANTISSA = 52, EXPONENT_OF_ONE = 1023, TERMS = 13, LARGEST = 700 };
#endif

/* exp(x) - 1, which keeps its digits near zero. NaN stays NaN. */
INLINE vector exp_less_one(vector x) {
    const vector zero = {0}, limit = zero + LARGEST, rounder = zero + 3 * (1LL << (MANTISSA - 1));
    x = (vector)choose(x > limit, (wholes)limit, choose(x < -limit, (wholes)-limit, (wholes)x));
    /* x = n log(2) + r. The first part of the logarithm is short, so its product is exact. */
    vector shifted = x * (real)1.4426950408889634 + rounder, n = shifted - rounder;
    vector r = x - n * (real)0.693359375 + n * (real)2.1219444005469058e-4, series = zero + 1;
    UNROLLED(i, TERMS - 1) series = 1 + series * (r * ((real)1 / (TERMS - i)));
    vector power = (vector)(((wholes)shifted - (wholes)rounder + EXPONENT_OF_ONE) << MANTISSA);
    return power * (series * r) + (power - 1);
}

INLINE vector sigmoid(vector x) { return 1 / (2 + exp_less_one(-x)); }

INLINE vector hyperbolic_tangent(vector x) {
    vector grown = exp_less_one(2 * x);
    return grown / (grown + 2);
}

/* These two take `left` numbers, or a vector's worth if that is fewer. */
INLINE vector load(const real *from, long left) {
    if (left >= LANES) return AT(from);
    real some[LANES] = {0};
    memcpy(some, from, left * sizeof(real));
    return AT(some);
}

INLINE void store(real *to, long left, vector v) {
    if (left >= LANES)
        AT(to) = v;
    else
        memcpy(to, &v, left * sizeof(real));
}

/* Gate `g` of a row, from unit `j` on. */
#define GET(row, g) load((row) + (g) * width + j, width - j)
#define PUT(row, g, v) store((row) + (g) * width + j, width - j, v)

/* `state` is the place of the sample's state before this step, and `row` counts from the start. */
static void step_forwards(const Sweep *s, long row, long state, const real *products) {
    const long width = s->width, next = state + s->samples * width;
    const real *x = s->inputs + row * s->count_of_gates * width;
    real *gates = s->gates + row * 4 * width;
    for (long j = 0; j < width; j += LANES) {
        vector first = sigmoid(GET(x, 0) + GET(products, 0));
        vector keep = sigmoid(GET(x, 1) + GET(products, 1)), new, last;
        if (s->cell) {
            new = hyperbolic_tangent(GET(x, 2) + GET(products, 2));
            last = sigmoid(GET(x, 3) + GET(products, 3));
            vector cell = keep * GET(s->cell + state, 0) + first * new;
            PUT(s->cell + next, 0, cell);
            PUT(s->hidden + next, 0, last * hyperbolic_tangent(cell));
        } else {
            last = GET(products, 2);
            new = hyperbolic_tangent(GET(x, 2) + first * last);
            PUT(s->hidden + next, 0, new + keep * (GET(s->hidden + state, 0) - new));
        }
        PUT(gates, 0, first), PUT(gates, 1, keep), PUT(gates, 2, new), PUT(gates, 3, last);
    }
}

/* Leaves in `d_hidden` the slope at the earlier state, but for its way through the weights. */
static void step_backwards(const Sweep *s, long row, long state, long sample) {
    const long width = s->width, next = state + s->samples * width;
    const real *gates = s->gates + row * 4 * width;
    real *d_x = s->d_inputs + row * s->count_of_gates * width;
    real *d_products = s->d_products + row * s->count_of_gates * width;
    real *d_hidden = s->d_hidden + sample * width;
    for (long j = 0; j < width; j += LANES) {
        vector first = GET(gates, 0), keep = GET(gates, 1), new = GET(gates, 2);
        vector last = GET(gates, 3), slope = GET(d_hidden, 0);
        if (s->cell) {
            real *d_cell = s->d_cell + sample * width;
            vector shown = hyperbolic_tangent(GET(s->cell + next, 0));
            vector at_cell = GET(d_cell, 0) + slope * last * (1 - shown * shown);
            PUT(d_x, 0, at_cell * new * first * (1 - first));
            PUT(d_x, 1, at_cell * GET(s->cell + state, 0) * keep * (1 - keep));
            PUT(d_x, 2, at_cell * first * (1 - new * new));
            PUT(d_x, 3, slope * shown * last * (1 - last));
            PUT(d_cell, 0, at_cell * keep), PUT(d_hidden, 0, (vector){0});
        } else {
            vector at_new = slope * (1 - keep) * (1 - new * new);
            vector at_first = at_new * last * first * (1 - first);
            vector at_keep = slope * (GET(s->hidden + state, 0) - new) * keep * (1 - keep);
            PUT(d_x, 0, at_first), PUT(d_x, 1, at_keep), PUT(d_x, 2, at_new);
            PUT(d_products, 0, at_first), PUT(d_products, 1, at_keep);
            PUT(d_products, 2, at_new * first), PUT(d_hidden, 0, slope * keep);
        }
    }
}

static void forwards(const void *job, long first, long last, Scratch *scratch) {
    const Sweep *s = job;
    const long width = s->width, all = s->count_of_gates * width, step = s->samples * width;
    real *panels = take_panels(all, width, scratch), *products = TAKE(real, s->samples * all);
    Matrices m = {.rows = s->samples, .columns = all, .depth = width, .a_row = width, .a_depth = 1,
                  .b_depth = 1, .b_column = width, .out = products, .out_row = all, .alpha = 1};
    for (long client = first; client < last; client++) {
        m.b = s->weight + client * s->weight_client;
        m.bias = s->bias ? s->bias + client * all : NULL;
        fill_panels(&m, panels);
        for (long position = 0; position < s->positions; position++) {
            long row = (client * s->positions + position) * s->samples;
            long state = row * width + client * step;
            m.a = s->hidden + state;
            multiply_panels(&m, panels);
            for (long sample = 0; sample < s->samples; sample++, row++, state += width) {
                if (!s->counted || s->counted[row]) {
                    step_forwards(s, row, state, products + sample * all);
                    continue;
                }
                memcpy(s->hidden + state + step, s->hidden + state, width * sizeof(real));
                if (s->cell) memcpy(s->cell + state + step, s->cell + state, width * sizeof(real));
            }
        }
    }
}

static void backwards(const void *job, long first, long last, Scratch *scratch) {
    const Sweep *s = job;
    const long width = s->width, all = s->count_of_gates * width, step = s->samples * width;
    real *panels = take_panels(width, all, scratch);
    Matrices m = {.rows = s->samples, .columns = width, .depth = all, .a_row = all, .a_depth = 1,
                  .b_depth = width, .b_column = 1, .out_row = width, .alpha = 1, .beta = 1};
    for (long client = first; client < last; client++) {
        m.b = s->weight + client * s->weight_client, m.out = s->d_hidden + client * step;
        fill_panels(&m, panels);
        for (long position = s->positions - 1; position >= 0; position--) {
            long row = (client * s->positions + position) * s->samples;
            long state = row * width + client * step;
            for (long i = 0; i < step; i++) m.out[i] += s->d_outputs[row * width + i];
            m.a = s->d_products + row * all;
            for (long sample = 0; sample < s->samples; sample++, row++, state += width) {
                if (!s->counted || s->counted[row]) {
                    step_backwards(s, row, state, client * s->samples + sample);
                    continue;
                }
                memset(s->d_inputs + row * all, 0, all * sizeof(real));
                memset(s->d_products + row * all, 0, all * sizeof(real));
            }
            multiply_panels(&m, panels);
        }
    }
}

EXPORT int sweep_forwards(const Sweep *s) { return share_work(forwards, s, s->clients, s->threads); }

EXPORT int sweep_backwards(const Sweep *s) {
    return share_work(backwards, s, s->clients, s->threads);
}
