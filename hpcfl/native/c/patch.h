/* The layout of images and filters in the sparse passes.
 *
 * One output stands for one *patch* of the image, as large as a filter. Images lie channels-last
 * here, so that a patch is a few vectors. Many channels are cut into blocks of one vector's width,
 * which keeps the part of the image that is in use in the fastest cache.
 */
#pragma once

#include "convolution.h"

typedef struct {
    long depth;           /* The numbers that a pixel takes in a block of the image. */
    long blocks, block;   /* How many there are, and the step from one to the next. */
    long vectors;         /* Of a patch, in each block. */
    long *offsets, *taps; /* Where each vector begins in the patch and in the filter. */
    long *lanes;          /* How many of its lanes are inside the patch, if the block is full. */
} Patch;

/* A few channels are packed without gaps, so that a patch's row is one run of numbers. Writing
 * needs `aligned` vectors, since a load is slow if it overlaps only part of a recent store. */
static inline Patch patch_of(const Convolution *c, const Sizes *s, int aligned, Scratch *scratch) {
    long run = c->kernel_width * c->channels, blocks = pieces(c->channels, LANES);
    int packed = !aligned && blocks <= 2 && 5 * pieces(run, LANES) < 4 * c->kernel_width * blocks;
    long across = packed ? pieces(run, LANES) : c->kernel_width;
    Patch p = {.depth = packed ? c->channels : LANES, .blocks = packed ? 1 : blocks};
    p.block = pieces(s->height * s->width * p.depth, LANES) * LANES + LANES;
    p.vectors = c->kernel_height * across;
    p.offsets = TAKE(long, p.vectors), p.taps = TAKE(long, p.vectors),
    p.lanes = TAKE(long, p.vectors);
    for (long v = 0; v < p.vectors; v++) {
        long i = v / across, j = v % across;
        p.offsets[v] = i * s->width * p.depth + j * LANES;
        p.taps[v] = i * run + j * (packed ? LANES : c->channels);
        p.lanes[v] = packed ? least(LANES, run - j * LANES) : LANES;
    }
    return p;
}

INLINE long channels_in(const Convolution *c, const Patch *p, long block) {
    return least(p->depth, c->channels - block * p->depth);
}

/* One client's filters as [block][filter][vector], with zeros in the lanes outside the patch. */
static inline void pack_filters(const Convolution *c, const Sizes *s, const Patch *p, long client,
                                real *filter, vector *packed) {
    for (long f = 0; f < c->filters; f++) {
        memcpy(filter, c->w + client * c->w_client + f * s->taps, s->taps * sizeof(real));
        for (long b = 0; b < p->blocks; b++) {
            long channels = p->depth == LANES ? channels_in(c, p, b) : LANES;
            for (long v = 0; v < p->vectors; v++)
                packed[(b * c->filters + f) * p->vectors + v] = only(
                    first_lanes(least(p->lanes[v], channels)), AT(filter + p->taps[v] + b * LANES));
        }
    }
}
