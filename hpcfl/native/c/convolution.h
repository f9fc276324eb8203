/* A stack's convolution with stride 1, then perhaps a 2x2 max pool and a ReLU. */
#pragma once

#include "pool.h"
#include "work.h"

/* The fields are those of `_Convolution` in convolution.py. Each pass uses some of the pointers. */
typedef struct {
    long threads, clients, samples, channels, height, width;
    long filters, kernel_height, kernel_width, top, left; /* The last two are the padding. */
    long pooled, rectified;
    real *x;                            /* [clients, samples, channels, height, width] */
    long x_client, x_sample, x_channel; /* Steps in memory. Each channel is contiguous. */
    real *w;                            /* [clients, filters, kernel rows, columns, channels] */
    long w_client;
    real *bias; /* [clients, filters]. May be NULL. */
    long bias_client;
    real *y;        /* [clients, samples, filters, rows, columns] */
    uint8_t *picks; /* Like y. NULL with neither a pool nor a ReLU. */
} Convolution;

typedef struct {
    long height, width;                  /* Of the padded image. */
    long plane;                          /* From one of its channels to the next. */
    long side;                           /* Of the pool's window: 1 or 2. */
    long rows, columns, pixels, outputs; /* Of one sample's y. */
    long taps;                           /* One filter's weights. */
} Sizes;

INLINE Sizes sizes_of(const Convolution *c) {
    Sizes s = {.height = c->height + 2 * c->top, .width = c->width + 2 * c->left};
    /* An odd number of cache lines, or all channels would compete for the same few. */
    s.plane = (pieces(s.height * s.width, 16) | 1) * 16;
    s.side = c->pooled ? 2 : 1;
    s.rows = (s.height - c->kernel_height + 1) / s.side;
    s.columns = (s.width - c->kernel_width + 1) / s.side;
    s.pixels = s.rows * s.columns;
    s.outputs = c->filters * s.pixels;
    s.taps = c->kernel_height * c->kernel_width * c->channels;
    return s;
}

/* `image` counts through all clients' samples. */
INLINE real *x_of(const Convolution *c, long image) {
    return c->x + image / c->samples * c->x_client + image % c->samples * c->x_sample;
}

/* Fetches the next image into the cache, a little at each of some steps of the work on this one. */
typedef struct {
    const char *next, *end;
    long bytes;
} Fetch;

INLINE Fetch fetch_after(const Convolution *c, long image, long steps) {
    long plane = c->height * c->width, size = (c->channels - 1) * c->x_channel + plane;
    if (c->x_channel > plane || image + 1 == c->clients * c->samples) return (Fetch){0};
    const real *x = x_of(c, image + 1);
    return (Fetch){(const char *)x, (const char *)(x + size), pieces(size * sizeof(real), steps)};
}

INLINE void fetch_some(Fetch *fetch) {
    for (long done = 0; done < fetch->bytes && fetch->next < fetch->end; done += CACHE_LINE) {
        __builtin_prefetch(fetch->next, 0, 2);
        fetch->next += CACHE_LINE;
    }
}

/* Room for a padded image, of at least four channels, that vectors may read past the end of. */
INLINE real *take_image(const Convolution *c, const Sizes *s, Scratch *scratch) {
    return TAKE(real, most(c->channels, 4) * s->plane + s->width + 8 * LANES);
}

/* The border of `padded` stays zero. */
static inline void pad_image(const Convolution *c, const Sizes *s, long image, real *padded) {
    const real *x = x_of(c, image);
    long runs = c->left ? c->height : 1, run = c->height * c->width / runs;
    padded += c->top * s->width + c->left;
    for (long k = 0; k < c->channels; k++)
        for (long i = 0; i < runs; i++)
            memcpy(padded + k * s->plane + i * s->width, x + k * c->x_channel + i * run,
                   run * sizeof(real));
}
