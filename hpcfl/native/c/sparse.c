/* The weight gradient, and the forward pass with the picks fixed. Both go filter by filter through
 * the outputs that count: a quarter of the pool's inputs at most, less those that the ReLU or a
 * zero gradient rules out.
 */
#include "patch.h"

enum { MOST_VECTORS = 10 }; /* Of a patch at once: each takes a register, and so does its offset. */

static void interleave(const Convolution *c, const Sizes *s, const Patch *p, const real *padded,
                       real *image) {
    long pixels = s->height * s->width;
    if (p->depth == 1) {
        memcpy(image, padded, pixels * sizeof(real));
        return;
    }
    for (long b = 0; b < p->blocks; b++) {
        /* A fourth channel of zeros makes this quick, and the next pixel overwrites it. */
        long channels = p->blocks == 1 && c->channels < 4 ? 4 : channels_in(c, p, b);
        transpose(padded + b * p->depth * s->plane, s->plane, channels, pixels,
                  image + b * p->block, p->depth);
    }
}

/* The outputs of one sample that count, filter by filter. */
typedef struct {
    int *corners; /* For each output: where in a block its window's first patch begins. */
    int *patches; /* For each output: where its picked patch begins. */
    uint8_t *counts, *no_picks;
    int *outputs; /* The list. */
    long *ends;   /* Filter f has the list's entries from ends[f] up to ends[f + 1]. */
} Active;

typedef int eight ANYWHERE(32);
static int set_bits[256][8]; /* The places of each byte's set bits. */
static uint8_t bit_count[256];

static __attribute__((constructor)) void tabulate_bits(void) {
    for (int byte = 0; byte < 256; byte++)
        for (int bit = 0; bit < 8; bit++)
            if (byte >> bit & 1) set_bits[byte][bit_count[byte]++] = bit;
}

static Active take_active(const Convolution *c, const Sizes *s, const Patch *p, Scratch *scratch) {
    Active a = {.corners = TAKE(int, s->outputs), .patches = TAKE(int, s->outputs)};
    a.counts = TAKE(uint8_t, s->outputs + 8), a.no_picks = TAKE(uint8_t, s->outputs);
    a.outputs = TAKE(int, s->outputs + 8), a.ends = TAKE(long, c->filters + 1);
    for (long i = 0; i < s->pixels; i++)
        a.corners[i] = (i / s->columns * s->width + i % s->columns) * s->side * p->depth;
    for (long f = 1; f < c->filters; f++)
        memcpy(a.corners + f * s->pixels, a.corners, s->pixels * sizeof(int));
    return a;
}

static void find_patches(long count, int right, int down, const uint8_t *restrict picks,
                         const real *restrict dy, const int *restrict corners,
                         int *restrict patches, uint8_t *restrict counts) {
    for (long i = 0; i < count; i++)
        patches[i] = corners[i] + (-(picks[i] & 1) & right) + (-(picks[i] >> 1 & 1) & down);
    if (dy)
        for (long i = 0; i < count; i++) counts[i] = (picks[i] < DEAD) & (dy[i] != 0);
    else
        for (long i = 0; i < count; i++) counts[i] = picks[i] < DEAD;
}

/* For the filters from `first` up to `last`. `dy` is the sample's gradient, or NULL. */
static void list_active(const Convolution *c, const Sizes *s, const Patch *p, long image,
                        long first, long last, const real *dy, Active a) {
    const uint8_t *picks = c->picks ? c->picks + image * s->outputs : a.no_picks;
    long pixels = s->pixels, from = first * pixels, listed = a.ends[first] = 0;
    find_patches((last - first) * pixels, p->depth, s->width * p->depth, picks + from,
                 dy ? dy + from : NULL, a.corners + from, a.patches + from, a.counts + from);
    for (long f = first; f < last; f++) {
        for (long i = f * pixels, end = i + pixels; i < end; i += 8) {
            uint64_t bytes;
            memcpy(&bytes, a.counts + i, 8);
            /* The product gathers the lowest bit of each of the eight bytes. */
            unsigned bits = bytes * 0x0102040810204080u >> 56 & ((1u << least(8, end - i)) - 1);
            *(eight *)(a.outputs + listed) = *(eight *)set_bits[bits] + (int)i;
            listed += bit_count[bits];
        }
        a.ends[f + 1] = listed;
    }
}

/* Some vectors of the filters from `first` up to `last`, and one block of one image. */
typedef struct {
    const Active *active;
    long first, last;
    const long *offsets;
    real *image, *y;
    vector *filters;
    long filter_step;
    real *totals; /* Gets each filter's sum of y. May be NULL. */
    Fetch fetch;
} Visit;

typedef enum { TO_FILTER, TO_OUTPUTS } Direction;

/* Add image times y to the filters, or image times the filters to y. */
INLINE void visit_as(Visit *visit, const int vectors, const Direction direction) {
    real *parts[MOST_VECTORS], *y = visit->y;
    UNROLLED(v, vectors) parts[v] = as_it_is(visit->image + visit->offsets[v]);
    const int *patches = visit->active->patches;
    for (long f = visit->first; f < visit->last; f++) {
        const Active *a = visit->active;
        const int *output = a->outputs + a->ends[f], *end = a->outputs + a->ends[f + 1];
        fetch_some(&visit->fetch);
        if (output == end) continue;
        vector held[MOST_VECTORS], *filter = visit->filters + f * visit->filter_step;
        UNROLLED(v, vectors) held[v] = direction == TO_FILTER ? (vector){0} : filter[v];
        real sum = 0;
        ROLLED do {
            long at = patches[*output];
            real value = y[*output];
            if (direction == TO_FILTER) {
                UNROLLED(v, vectors) held[v] += value * AT(parts[v] + at);
                sum += value;
            } else {
                vector product = held[0] * AT(parts[0] + at);
                UNROLL for (int v = 1; v < vectors; v++)
                    product += held[v] * AT(parts[v] + at);
                y[*output] = value + sum_of_lanes(product);
            }
        } while (++output < end);
        if (direction == TO_FILTER)
            UNROLLED(v, vectors) filter[v] += held[v];
        if (visit->totals) visit->totals[f] += sum;
    }
}

#define SIZE(n) \
    case n: \
        direction == TO_FILTER ? visit_as(visit, n, TO_FILTER) : visit_as(visit, n, TO_OUTPUTS); \
        break;

static __attribute__((noinline)) void run_visit(Visit *visit, int vectors, Direction direction) {
    switch (vectors) {
        SIZE(1) SIZE(2) SIZE(3) SIZE(4) SIZE(5) SIZE(6) SIZE(7) SIZE(8) SIZE(9) SIZE(10)
    }
}

/* All vectors and blocks of image n. `visit` has those of the first. */
static void visit_all(const Convolution *c, const Patch *p, long n, Direction direction,
                      Visit visit) {
    long steps = p->blocks * pieces(p->vectors, MOST_VECTORS) * (visit.last - visit.first);
    vector *filters = visit.filters;
    visit.fetch = fetch_after(c, n, steps), visit.filter_step = p->vectors;
    for (long b = 0; b < p->blocks; b++, visit.image += p->block) {
        for (long v = 0, count; v < p->vectors; v += count) {
            count = next_piece(p->vectors - v, MOST_VECTORS);
            visit.offsets = p->offsets + v,
            visit.filters = filters + b * c->filters * p->vectors + v;
            run_visit(&visit, count, direction);
            visit.totals = NULL;
        }
    }
}

/* With fewer clients than threads, each client's filters are shared out too. */
INLINE long parts_of_a_client(const Convolution *c) {
    return least(pieces(c->threads, c->clients), c->filters);
}

static void to_filters(const void *job, long first_item, long last_item, Scratch *scratch) {
    const Convolution *c = job;
    const Sizes s = sizes_of(c);
    const Patch p = patch_of(c, &s, 0, scratch);
    const Active a = take_active(c, &s, &p, scratch);
    long parts = parts_of_a_client(c), size = p.blocks * c->filters * p.vectors;
    real *padded = take_image(c, &s, scratch), *image = TAKE(real, p.blocks * p.block + 4);
    real *filter = TAKE(real, s.taps + LANES), *totals = TAKE(real, c->filters);
    vector *sums = TAKE(vector, size);

    for (long item = first_item; item < last_item; item++) {
        long client = item / parts, part = item % parts;
        long first = c->filters * part / parts, last = c->filters * (part + 1) / parts;
        memset(sums, 0, size * sizeof(vector));
        memset(totals, 0, c->filters * sizeof(real));
        for (long n = client * c->samples; n < (client + 1) * c->samples; n++) {
            real *dy = c->y + n * s.outputs;
            list_active(c, &s, &p, n, first, last, dy, a);
            if (!a.ends[last]) continue; /* As for a sample that is padding. */
            pad_image(c, &s, n, padded);
            interleave(c, &s, &p, padded, image);
            Visit visit = {
                &a, first, last, .image = image, .y = dy, .filters = sums, .totals = totals};
            visit_all(c, &p, n, TO_FILTER, visit);
        }
        for (long f = first; f < last; f++) {
            /* In rising order, so that the lanes outside the patch are overwritten. */
            for (long v = 0; v < p.vectors; v++)
                for (long b = 0; b < p.blocks; b++)
                    AT(filter + p.taps[v] + b * LANES) = sums[(b * c->filters + f) * p.vectors + v];
            memcpy(c->w + client * c->w_client + f * s.taps, filter, s.taps * sizeof(real));
            c->bias[client * c->bias_client + f] = totals[f];
        }
    }
}

/* A lane outside the patch has a weight of zero, but makes NaN of an infinity next to the patch.
 * So such an output is worked out again, one number at a time. */
static real one_output(const Convolution *c, const Sizes *s, const real *w, const real *patch) {
    real sum = 0;
    for (long i = 0; i < c->kernel_height; i++)
        for (long j = 0; j < c->kernel_width; j++)
            for (long k = 0; k < c->channels; k++)
                sum += *w++ * patch[k * s->plane + i * s->width + j];
    return sum;
}

static void to_outputs(const void *job, long first, long last, Scratch *scratch) {
    const Convolution *c = job;
    const Sizes s = sizes_of(c);
    const Patch p = patch_of(c, &s, 0, scratch);
    const Active a = take_active(c, &s, &p, scratch);
    real *padded = take_image(c, &s, scratch), *image = TAKE(real, p.blocks * p.block + 4);
    real *filter = TAKE(real, s.taps + LANES);
    vector *filters = TAKE(vector, p.blocks * c->filters * p.vectors);

    for (long n = first, client = -1; n < last; n++) {
        real *y = memset(c->y + n * s.outputs, 0, s.outputs * sizeof(real));
        if (client != n / c->samples)
            pack_filters(c, &s, &p, client = n / c->samples, filter, filters);
        list_active(c, &s, &p, n, 0, c->filters, NULL, a);
        pad_image(c, &s, n, padded);
        interleave(c, &s, &p, padded, image);
        visit_all(c, &p, n, TO_OUTPUTS,
                  (Visit){&a, 0, c->filters, .image = image, .y = y, .filters = filters});
        for (long f = 0; f < c->filters; f++) {
            const real *w = c->w + client * c->w_client + f * s.taps;
            real bias = c->bias ? c->bias[client * c->bias_client + f] : 0;
            for (long entry = a.ends[f]; entry < a.ends[f + 1]; entry++) {
                int i = a.outputs[entry];
                if (y[i] != y[i]) y[i] = one_output(c, &s, w, padded + a.patches[i] / p.depth);
                y[i] += bias;
            }
        }
    }
}

/* From x and the gradient in y, writes the gradients of the weights and the bias. */
EXPORT int convolution_weight_gradient(const Convolution *c) {
    return share_work(to_filters, c, c->clients * parts_of_a_client(c), c->threads);
}

/* Writes y at the picks that an earlier pass made. */
EXPORT int convolve_at_picks(const Convolution *c) {
    return share_work(to_outputs, c, c->clients * c->samples, c->threads);
}
