/* The input gradient, patch by patch. The filters that picked a patch are summed in registers, so
 * that the image is written to once for all of them: a store costs as much as three products.
 */
#include "patch.h"

enum { MOST_VECTORS = REGISTERS == 16 ? 13 : 25, GROUP = 64 };

/* Some vectors of up to GROUP filters, and one block of one image. */
typedef struct {
    const Sizes *sizes;
    const uint64_t *picked; /* [corner][output pixel]: a bit for each filter that counts there. */
    const real *dy;
    const vector *filters;
    long filter_step;
    const long *offsets;
    real *image;
} Spread;

INLINE void spread_as(const Spread *spread, const int vectors) {
    const Sizes s = *spread->sizes;
    const long step = spread->filter_step * LANES, *offsets = spread->offsets;
    const real *filters = (const real *)spread->filters;
    for (long i = 0; i < s.rows * s.side; i++) {
        for (long b = 0; b < s.side; b++) {
            long pixel = (i >> (s.side - 1)) * s.columns, corner = (i & (s.side - 1)) * 2 + b;
            const uint64_t *picked = spread->picked + corner * s.pixels + pixel;
            const real *dy = spread->dy + pixel;
            real *patch = spread->image + (i * s.width + b) * LANES;
            for (long j = 0; j < s.columns; j++, patch += s.side * LANES) {
                uint64_t bits = picked[j];
                if (!bits) continue;
                vector sums[MOST_VECTORS];
                UNROLLED(v, vectors) sums[v] = (vector){0};
                ROLLED do {
                    long f = __builtin_ctzll(bits);
                    real value = dy[f * s.pixels + j];
                    const real *filter = as_it_is(filters + f * step);
                    UNROLLED(v, vectors) sums[v] += value * AT(filter + v * LANES);
                } while (bits &= bits - 1);
                UNROLLED(v, vectors) AT(patch + offsets[v]) += sums[v];
            }
        }
    }
}

#define SIZE(n) \
    case n: \
        if ((n) <= MOST_VECTORS) spread_as(spread, n); \
        break;
#define SIZES(n) SIZE(n + 1) SIZE(n + 2) SIZE(n + 3) SIZE(n + 4) SIZE(n + 5)

static __attribute__((noinline)) void run_spread(const Spread *spread, int vectors) {
    switch (vectors) { SIZES(0) SIZES(5) SIZES(10) SIZES(15) SIZES(20) }
}

/* `picks` and `dy` are those of `count` filters. */
static void find_picked(const Sizes *s, long count, const uint8_t *restrict picks,
                        const real *restrict dy, uint8_t *restrict live, uint8_t *restrict bytes,
                        uint64_t *restrict picked) {
    typedef uint8_t sixteen ANYWHERE(16);
    const long pixels = s->pixels, corners = s->side * s->side;
    for (long i = 0; i < count * pixels; i++) live[i] = picks[i] | (dy[i] == 0 ? DEAD : 0);
    memset(picked, 0, corners * pixels * sizeof(uint64_t));
    for (long first = 0; first < count; first += 8) {
        for (long corner = 0; corner < corners; corner++) {
            for (long i = 0; i < pixels; i += 16) {
                sixteen bits = {0};
                for (long f = least(count, first + 8) - 1; f >= first; f--)
                    bits = bits + bits -
                           (sixteen)(*(sixteen *)(live + f * pixels + i) == (uint8_t)corner);
                *(sixteen *)(bytes + corner * pixels + i) = bits;
            }
        }
        for (long i = 0; i < corners * pixels; i++) picked[i] |= (uint64_t)bytes[i] << first;
    }
}

static void to_images(const void *job, long first, long last, Scratch *scratch) {
    const Convolution *c = job;
    const Sizes s = sizes_of(c);
    const Patch p = patch_of(c, &s, 1, scratch);
    real *image = TAKE(real, p.blocks * p.block), *filter = TAKE(real, s.taps + LANES);
    vector *filters = TAKE(vector, p.blocks * c->filters * p.vectors);
    uint8_t *no_picks = TAKE(uint8_t, c->picks ? 0 : s.outputs),
            *bytes = TAKE(uint8_t, 4 * s.pixels + 16);
    uint8_t *live = TAKE(uint8_t, least(GROUP, c->filters) * s.pixels + 16);
    uint64_t *picked = TAKE(uint64_t, s.side *s.side *s.pixels);
    Spread spread = {.sizes = &s, .picked = picked, .filter_step = p.vectors};
    long client = -1, runs = c->left ? c->height : 1, run = c->height * c->width / runs;

    for (long n = first; n < last; n++) {
        if (client != n / c->samples)
            pack_filters(c, &s, &p, client = n / c->samples, filter, filters);
        memset(image, 0, p.blocks * p.block * sizeof(real));
        const uint8_t *picks = c->picks ? c->picks + n * s.outputs : no_picks;
        for (long f = 0; f < c->filters; f += GROUP) {
            spread.dy = c->y + n * s.outputs + f * s.pixels;
            find_picked(&s, least(GROUP, c->filters - f), picks + f * s.pixels, spread.dy, live,
                        bytes, picked);
            for (long b = 0; b < p.blocks; b++) {
                spread.image = image + b * p.block;
                for (long v = 0, count; v < p.vectors; v += count) {
                    count = next_piece(p.vectors - v, MOST_VECTORS);
                    spread.filters = filters + (b * c->filters + f) * p.vectors + v;
                    spread.offsets = p.offsets + v;
                    run_spread(&spread, count);
                }
            }
        }
        for (long b = 0; b < p.blocks; b++)
            for (long i = 0; i < runs; i++)
                transpose(image + b * p.block + ((c->top + i) * s.width + c->left) * LANES, LANES,
                          run, channels_in(c, &p, b),
                          x_of(c, n) + b * LANES * c->x_channel + i * run, c->x_channel);
    }
}

/* From w and the gradient in y, writes the gradient of x. */
EXPORT int convolution_input_gradient(const Convolution *c) {
    return share_work(to_images, c, c->clients * c->samples, c->threads);
}
