/* The dense forward pass, as tiles of sums that stay in registers.
 *
 * A vector's lanes hold neighbouring filters, or neighbouring pixels where that wastes fewer of
 * them, as it does in a layer with 6 or 10 filters.
 */
#include "convolution.h"

enum { TILE_NUMBERS = 6, TILE_VECTORS = REGISTERS / 8, TILE_WIDTH = TILE_VECTORS * LANES };

/* out[n][v] = the sum over the taps of number n times vector v. One of the two is a weight, whose
 * taps follow each other. The other is in the image, and `offsets` finds its taps. */
typedef struct {
    const real *numbers[TILE_NUMBERS], *vectors;
    const int *offsets;
    long taps;
    real *out;
    long out_step;
} Tile;

INLINE void multiply(const Tile *tile, const int numbers, const int vectors,
                     const int over_pixels) {
    vector sums[TILE_NUMBERS][TILE_VECTORS];
    const real *from[TILE_NUMBERS];
    UNROLLED(n, numbers) {
        from[n] = as_it_is(tile->numbers[n]);
        UNROLLED(v, vectors) sums[n][v] = (vector){0};
    }
    const real *first = tile->vectors;
    const int *offsets = tile->offsets;
    long taps = tile->taps, t = 0;
    ROLLED do {
        const real *row = first + (over_pixels ? offsets[t] : t * TILE_WIDTH);
        long place = over_pixels ? t : offsets[t];
        vector factors[TILE_VECTORS];
        UNROLLED(v, vectors) factors[v] = AT(row + v * LANES);
        UNROLLED(n, numbers)
            UNROLLED(v, vectors) sums[n][v] += from[n][place] * factors[v];
    } while (++t < taps);
    real *out = tile->out;
    long step = tile->out_step;
    UNROLLED(n, numbers)
        UNROLLED(v, vectors) AT(out + n * step + v * LANES) = sums[n][v];
}

/* Each size of tile has code of its own, in which the sums are registers. */
#define SIZE(n, v) \
    case 8 * (n) + (v): \
        if ((v) > TILE_VECTORS) break; \
        over_pixels ? multiply(tile, n, v, 1) : multiply(tile, n, v, 0); \
        break;
#define SIZES(n) SIZE(n, 1) SIZE(n, 2) SIZE(n, 3) SIZE(n, 4)

static __attribute__((noinline)) void run_tile(const Tile *tile, int numbers, int vectors,
                                               int over_pixels) {
    switch (8 * numbers + vectors) { SIZES(1) SIZES(2) SIZES(3) SIZES(4) SIZES(5) SIZES(6) }
}

/* Where the sums of a few filters wait for the pool: [filter][corner][row][column]. */
typedef struct {
    real *values;
    long filter, corner, row; /* Steps in memory. */
    long rows, columns;
} Sums;

INLINE void finish_as(const Convolution *c, const Sizes *s, Sums sums, long first, long count,
                      long image, whole *picks, const int corners, const int rectified) {
    real *y = c->y + image * s->outputs;
    const real *biases = c->bias ? c->bias + image / c->samples * c->bias_client : NULL;
    long place = first * s->pixels, outputs = s->outputs;
    for (long f = 0; f < count; f++) {
        real bias = biases ? biases[first + f] : 0;
        for (long i = 0; i < sums.rows; i++, place += sums.columns) {
            for (long j = 0; j < sums.columns; j += LANES) {
                const real *from = sums.values + f * sums.filter + i * sums.row + j;
                vector values[4];
                UNROLLED(k, corners) values[k] = AT(from + k * sums.corner) + bias;
                /* Lanes past the end of a row are overwritten by the rows that follow. */
                vector best = best_of(values, corners, rectified, picks + place + j);
                if (place + j + LANES <= outputs) {
                    AT(y + place + j) = best;
                } else {
                    vector last = best;
                    memcpy(y + place + j, &last, (outputs - place - j) * sizeof(real));
                }
            }
        }
    }
}

/* Bias, pool and ReLU for `count` filters. Call it for the filters in rising order. */
static void finish(const Convolution *c, const Sizes *s, Sums sums, long first, long count,
                   long image, whole *picks) {
    if (c->pooled && c->rectified)
        finish_as(c, s, sums, first, count, image, picks, 4, 1);
    else if (c->pooled)
        finish_as(c, s, sums, first, count, image, picks, 4, 0);
    else if (c->rectified)
        finish_as(c, s, sums, first, count, image, picks, 1, 1);
    else
        finish_as(c, s, sums, first, count, image, picks, 1, 0);
}

static void keep_picks(const Convolution *c, long outputs, long image,
                       const whole *restrict picks) {
    if (!c->picks) return;
    uint8_t *restrict to = c->picks + image * outputs;
    for (long i = 0; i < outputs; i++) to[i] = (uint8_t)picks[i];
}

/* A short batch is padded with one sample again and again. If this image equals the one before it,
 * which must be done, so do its results. */
static int repeat_results(const Convolution *c, const Sizes *s, long image) {
    if (image % c->samples == 0) return 0;
    const real *x = x_of(c, image);
    for (long k = 0; k < c->channels; k++, x += c->x_channel)
        if (memcmp(x, x - c->x_sample, c->height * c->width * sizeof(real))) return 0;
    long place = image * s->outputs;
    memcpy(c->y + place, c->y + place - s->outputs, s->outputs * sizeof(real));
    if (c->picks) memcpy(c->picks + place, c->picks + place - s->outputs, s->outputs);
    return 1;
}

static void over_filters(const void *job, long first, long last, Scratch *scratch) {
    const Convolution *c = job;
    const Sizes s = sizes_of(c);
    long blocks = pieces(c->filters, TILE_WIDTH), places = s.side * s.side * s.pixels, client = -1;
    real *padded = take_image(c, &s, scratch), *w = TAKE(real, blocks * s.taps * TILE_WIDTH);
    real *by_place = TAKE(real, places * TILE_WIDTH);
    Sums sums = {.filter = (pieces(places, 16) | 1) * 16, .corner = s.pixels, .rows = 1};
    sums.columns = s.pixels, sums.values = TAKE(real, TILE_WIDTH * sums.filter + LANES);
    whole *picks = TAKE(whole, s.outputs + LANES);
    int *offsets = TAKE(int, s.taps), *starts = TAKE(int, places), *next = offsets;
    for (long i = 0; i < c->kernel_height; i++)
        for (long j = 0; j < c->kernel_width; j++)
            for (long k = 0; k < c->channels; k++) *next++ = k * s.plane + i * s.width + j;
    next = starts;
    for (long corner = 0; corner < s.side * s.side; corner++)
        for (long i = 0; i < s.rows; i++)
            for (long j = 0; j < s.columns; j++)
                *next++ = (s.side * i + corner / 2) * s.width + s.side * j + corner % 2;
    long tiles = pieces(places, TILE_NUMBERS), smaller = places / tiles, larger = places % tiles;

    for (long image = first; image < last; image++) {
        if (image > first && repeat_results(c, &s, image)) continue;
        if (client != image / c->samples) {
            client = image / c->samples;
            for (long f = 0; f < c->filters; f += TILE_WIDTH)
                transpose(c->w + client * c->w_client + f * s.taps, s.taps,
                          least(TILE_WIDTH, c->filters - f), s.taps, w + f * s.taps, TILE_WIDTH);
        }
        pad_image(c, &s, image, padded);
        Fetch fetch = fetch_after(c, image, blocks * tiles);
        for (long f = 0; f < c->filters; f += TILE_WIDTH) {
            long count = least(TILE_WIDTH, c->filters - f);
            Tile tile = {.vectors = w + f * s.taps, .offsets = offsets, .taps = s.taps};
            tile.out_step = TILE_WIDTH;
            for (long t = 0, place = 0; t < tiles; t++) {
                long numbers = smaller + (t < larger);
                tile.out = by_place + place * TILE_WIDTH;
                for (long n = 0; n < numbers; n++) tile.numbers[n] = padded + starts[place++];
                fetch_some(&fetch);
                run_tile(&tile, numbers, pieces(count, LANES), 0);
            }
            transpose(by_place, TILE_WIDTH, places, count, sums.values, sums.filter);
            finish(c, &s, sums, f, count, image, picks);
        }
        keep_picks(c, s.outputs, image, picks);
    }
}

/* Space-to-depth: the pixels at each corner of the pool's windows become a plane of their own. */
static void separate_corners(const Convolution *c, const Sizes *s, const real *padded, real *planes,
                             long plane) {
    long half = pieces(s->width, 2), height = s->height, width = s->width;
    for (long k = 0; k < c->channels; k++) {
        for (long i = 0; i < height; i++) {
            const real *from = padded + k * s->plane + i * width;
            real *to = planes + (4 * k + i % 2 * 2) * plane + i / 2 * half;
            for (long j = 0; j < half; j += LANES) {
                vector a = AT(from + 2 * j), b = AT(from + 2 * j + LANES);
                AT(to + j) = even_lanes(a, b);
                AT(to + plane + j) = odd_lanes(a, b);
            }
        }
    }
}

/* Vectors run on from the end of one row into the next, and the sums in between are dropped. */
INLINE long vectors_of_pixels(const Sizes *s) {
    return pieces((s->rows - 1) * pieces(s->width, s->side) + s->columns, LANES);
}

static void over_pixels(const void *job, long first, long last, Scratch *scratch) {
    const Convolution *c = job;
    const Sizes s = sizes_of(c);
    long corners = s.side * s.side, width = pieces(s.width, s.side), span = vectors_of_pixels(&s);
    long plane = c->pooled ? (pieces(pieces(s.height, 2) * width + LANES, 16) | 1) * 16 : s.plane;
    real *padded = take_image(c, &s, scratch);
    real *planes = c->pooled ? TAKE(real, 4 * c->channels * plane) : padded;
    Sums sums = {.corner = span * LANES, .row = width, .rows = s.rows, .columns = s.columns};
    sums.filter = corners * sums.corner,
    sums.values = TAKE(real, TILE_NUMBERS * sums.filter + LANES);
    whole *picks = TAKE(whole, s.outputs + LANES);
    int *offsets = TAKE(int, corners *s.taps), *next = offsets;
    for (long corner = 0; corner < corners; corner++)
        for (long i = corner / 2; i < corner / 2 + c->kernel_height; i++)
            for (long j = corner % 2; j < corner % 2 + c->kernel_width; j++)
                for (long k = 0; k < c->channels; k++)
                    *next++ = (k * corners + i % s.side * 2 + j % s.side) * plane +
                              i / s.side * width + j / s.side;

    for (long image = first; image < last; image++) {
        if (image > first && repeat_results(c, &s, image)) continue;
        const real *w = c->w + image / c->samples * c->w_client;
        pad_image(c, &s, image, padded);
        Fetch fetch = fetch_after(c, image, corners * pieces(span, TILE_VECTORS));
        if (c->pooled) separate_corners(c, &s, padded, planes, plane);
        for (long f = 0, count; f < c->filters; f += count) {
            count = next_piece(c->filters - f, TILE_NUMBERS);
            Tile tile = {.taps = s.taps, .out_step = sums.filter};
            for (long n = 0; n < count; n++) tile.numbers[n] = w + (f + n) * s.taps;
            for (long v = 0; v < span; v += TILE_VECTORS) {
                tile.vectors = planes + v * LANES;
                for (long corner = 0; corner < corners; corner++) {
                    tile.offsets = offsets + corner * s.taps;
                    tile.out = sums.values + corner * sums.corner + v * LANES;
                    fetch_some(&fetch);
                    run_tile(&tile, count, least(TILE_VECTORS, span - v), 1);
                }
            }
            finish(c, &s, sums, f, count, image, picks);
        }
        keep_picks(c, s.outputs, image, picks);
    }
}

/* Writes y and the picks. */
EXPORT int convolve(const Convolution *c) {
    const Sizes s = sizes_of(c);
    /* Each way's multiplications. Lanes of filters must also be transposed afterwards. */
    long by_pixels = vectors_of_pixels(&s) * c->filters * s.taps;
    long by_filters = s.pixels * pieces(c->filters, LANES) * (s.taps + LANES);
    Work *work = by_pixels < by_filters ? over_pixels : over_filters;
    return share_work(work, c, c->clients * c->samples, c->threads);
}
