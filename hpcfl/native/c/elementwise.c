/* Passes over memory that torch would make several times, one for each operation. */
#include <math.h>

#include "work.h"

enum { RUN = 1 << 14 }; /* Threads take whole runs, so that they cannot move a vector's edges. */

/* The fields of each job are those of its namesake in elementwise.py. */
typedef struct {
    long threads, planes, channels, pixels;
    const uint8_t *stored;
    const real *mean, *std; /* For each channel. Both may be NULL. */
    real *out;
} Pixels;

static void convert_planes(const void *job, long first, long last, Scratch *unused) {
    const Pixels *p = job;
    for (long plane = first, pixels = p->pixels; plane < last; plane++) {
        const uint8_t *restrict from = p->stored + plane * pixels;
        real *restrict to = p->out + plane * pixels;
        if (p->mean) {
            real mean = p->mean[plane % p->channels], std = p->std[plane % p->channels];
            for (long i = 0; i < pixels; i++) to[i] = ((real)from[i] / 255 - mean) / std;
        } else {
            for (long i = 0; i < pixels; i++) to[i] = (real)from[i] / 255;
        }
    }
}

EXPORT int convert_pixels(const Pixels *p) { return share_work(convert_planes, p, p->planes, p->threads); }

typedef struct {
    long threads, count;
    real *weights;
    const real *gradient;
    real *first, *second; /* The moments. SGD has no second, and without momentum no first. */
    double rate, weight_decay, beta1, beta2, epsilon;
} Step;

static void step_runs(const void *job, long first_run, long last_run, Scratch *unused) {
    const Step *s = job;
    real *restrict w = s->weights, *restrict m = s->first, *restrict v = s->second;
    const real *restrict g = s->gradient;
    const real rate = s->rate, decay = s->weight_decay, beta1 = s->beta1, beta2 = s->beta2;
    const real new1 = 1 - s->beta1, new2 = 1 - s->beta2, epsilon = s->epsilon;
    for (long run = first_run; run < last_run; run++) {
        long start = run * RUN, end = least(start + RUN, s->count);
        if (v) {
            for (long i = start; i < end; i++) {
                real slope = g[i] + decay * w[i];
                m[i] += new1 * (slope - m[i]);
                v[i] = beta2 * v[i] + new2 * slope * slope;
                w[i] -= rate * m[i] / (ROOT(v[i]) + epsilon);
            }
        } else if (m) {
            for (long i = start; i < end; i++) {
                m[i] = beta1 * m[i] + (g[i] + decay * w[i]);
                w[i] -= rate * m[i];
            }
        } else {
            for (long i = start; i < end; i++) w[i] -= rate * (g[i] + decay * w[i]);
        }
    }
}

EXPORT int take_step(const Step *s) { return share_work(step_runs, s, pieces(s->count, RUN), s->threads); }

typedef struct {
    long threads, count;
    const real *term;
    int64_t *word, *lower_word; /* The second may be NULL. */
    double scale, lower_scale;
} FixedPoint;

/* The nearest whole number, if that is below 2^62. AVX2 cannot convert to 64 bits, but adding
 * 1.5 * 2^52 leaves a small number's digits in the low bits of the sum. */
INLINE int64_t nearest(double value) {
    union { double real; int64_t bits; } magic = {0x1.8p52}, high = {value * 0x1p-32 + magic.real};
    union { double real; int64_t bits; } low = {value - (high.real - magic.real) * 0x1p32 + magic.real};
    return (int64_t)((uint64_t)(high.bits - magic.bits) << 32) + (low.bits - magic.bits);
}

static void add_runs(const void *job, long first_run, long last_run, Scratch *unused) {
    const FixedPoint *f = job;
    const real *restrict term = f->term;
    int64_t *restrict word = f->word, *restrict lower_word = f->lower_word;
    const double scale = f->scale, lower_scale = f->lower_scale;
    for (long run = first_run; run < last_run; run++) {
        long start = run * RUN, end = least(start + RUN, f->count);
        if (!lower_word) {
            for (long i = start; i < end; i++) word[i] += nearest(term[i] * (real)scale);
            continue;
        }
        for (long i = start; i < end; i++) {
            double scaled = term[i] * scale, whole_part = rint(scaled);
            word[i] += nearest(whole_part);
            lower_word[i] += nearest((scaled - whole_part) * lower_scale);
        }
    }
}

EXPORT int add_fixed_point(const FixedPoint *f) {
    return share_work(add_runs, f, pieces(f->count, RUN), f->threads);
}
