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

EXPORT int convert_pixels(const Pixels *p) {
    return share_work(convert_planes, p, p->planes, p->threads);
}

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

EXPORT int take_step(const Step *s) {
    return share_work(step_runs, s, pieces(s->count, RUN), s->threads);
}

typedef struct {
    long threads, count;
    const real *term;
    int64_t *word, *lower_word; /* The second may be NULL. */
    double scale, lower_scale;
} FixedPoint;

/* The nearest whole number, if that is below 2^62. AVX2 cannot convert to 64 bits, but adding
 * 1.5 * 2^52 leaves a small number's digits in the low bits of the sum. */
INLINE int64_t nearest(double value) {
    union {
        double real;
        int64_t bits;
    } magic = {0x1.8p52}, high = {value * 0x1p-32 + magic.real};
    union {
        double real;
        int64_t bits;
    } low = {value - (high.real - magic.real) * 0x1p32 + magic.real};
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

typedef struct {
    long threads, count, seed;
    real *out;
    double keep;
} Dropout;

/* SplitMix64 (Steele, Lea and Flood 2014) gives each run a key. */
INLINE uint64_t key_of(uint64_t seed, uint64_t run) {
    uint64_t z = seed + (run + 1) * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

/* MurmurHash3's finaliser (Appleby), which vectors of 32 bits can compute. */
INLINE uint32_t scramble(uint32_t h) {
    h = (h ^ h >> 16) * 0x85ebca6bu;
    h = (h ^ h >> 13) * 0xc2b2ae35u;
    return h ^ h >> 16;
}

static void draw_runs(const void *job, long first_run, long last_run, Scratch *unused) {
    const Dropout *d = job;
    const int32_t kept_below = least(d->keep * 0x1p31, INT32_MAX);
    const real scale = 1 / d->keep;
    for (long run = first_run; run < last_run; run++) {
        uint64_t key = key_of(d->seed, run);
        uint32_t inner = key, outer = key >> 32, count = least(RUN, d->count - run * RUN);
        real *out = d->out + run * RUN;
        for (uint32_t i = 0; i < count; i++)
            out[i] = (int32_t)(scramble(scramble(i + inner) + outer) >> 1) < kept_below ? scale : 0;
    }
}

EXPORT int draw_dropout(const Dropout *d) {
    return share_work(draw_runs, d, pieces(d->count, RUN), d->threads);
}
