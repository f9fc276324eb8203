/* A convolution of many channels on a small image, as one matrix product for each tap.
 *
 * Products with the padding are left out. On the last layers of a ResNet they are most of them.
 */
#include "matrices.h"

/* Channels-last: the steps in memory to the next client, sample, row and column. */
typedef struct {
    real *values;
    long client, sample, row, column;
    long height, width, channels;
} Images;

/* The fields are those of `_Wide` in wide.py. */
typedef struct {
    long threads, clients, samples;
    Images x, y;
    real *w; /* [clients, filters, kernel rows, columns, channels] */
    long w_client, kernel_height, kernel_width;
    long stride[2], padding[2], dilation[2];
    long forward; /* If not, y is the gradient, and x is added to. */
} Wide;

enum { PIXELS = 512 }; /* About this many outputs at a time, so that they stay in the cache. */

/* The places of the pairs of pixels that one tap joins, in some samples. Returns their number. */
static long join(const Wide *c, long tap, long first, long last, long *in_x, long *in_y) {
    long top = tap / c->kernel_width * c->dilation[0] - c->padding[0], count = 0;
    long left = tap % c->kernel_width * c->dilation[1] - c->padding[1];
    for (long n = first; n < last; n++) {
        for (long i = 0, row = top; i < c->y.height; i++, row += c->stride[0]) {
            for (long j = 0, column = left; j < c->y.width; j++, column += c->stride[1]) {
                if (row < 0 || row >= c->x.height || column < 0 || column >= c->x.width) continue;
                in_x[count] = n * c->x.sample + row * c->x.row + column * c->x.column;
                in_y[count++] = n * c->y.sample + i * c->y.row + j * c->y.column;
            }
        }
    }
    return count;
}

/* A thread takes some columns of one of a client's `groups`: of samples, or of a single tap. */
typedef struct {
    long samples, groups, columns, size, parts;
} Shares;

static Shares shares_of(const Wide *c, int by_tap) {
    Shares s = {.samples = next_piece(c->samples, pieces(PIXELS, c->y.height * c->y.width))};
    s.groups = by_tap ? c->kernel_height * c->kernel_width : pieces(c->samples, s.samples);
    s.columns = c->forward ? c->y.channels : c->x.channels;
    s.size = columns_at_a_time(s.columns, c->clients * s.groups, c->threads);
    s.parts = pieces(s.columns, s.size);
    return s;
}

static void to_images(const void *job, long first, long last, Scratch *scratch) {
    const Wide *c = job;
    const Shares s = shares_of(c, 0);
    const Images *from = c->forward ? &c->x : &c->y, *to = c->forward ? &c->y : &c->x;
    long taps = c->kernel_height * c->kernel_width, filter = taps * c->x.channels;
    long pairs = s.samples * c->y.height * c->y.width, *in_x = TAKE(long, pairs),
         *in_y = TAKE(long, pairs);
    real *copies = take_copies(0, s.columns, from->channels, scratch);
    Matrices m = {.columns = s.columns, .depth = from->channels, .alpha = 1, .beta = 1};
    m.a = from->values, m.a_client = from->client, m.a_depth = 1,
    m.a_rows = c->forward ? in_x : in_y;
    m.out = to->values, m.out_client = to->client, m.out_rows = c->forward ? in_y : in_x;
    m.b_client = c->w_client, m.b_depth = c->forward ? 1 : filter,
    m.b_column = c->forward ? filter : 1;
    for (long item = first; item < last; item++) {
        long column = item % s.parts * s.size, sample = item / s.parts % s.groups * s.samples;
        for (long tap = 0; tap < taps; tap++) {
            m.rows = join(c, tap, sample, least(sample + s.samples, c->samples), in_x, in_y);
            m.b = c->w + tap * c->x.channels;
            if (m.rows)
                multiply_columns(&m, item / s.parts / s.groups, column,
                                 least(column + s.size, s.columns), copies);
        }
    }
}

static void to_filters(const void *job, long first, long last, Scratch *scratch) {
    const Wide *c = job;
    const Shares s = shares_of(c, 1);
    long pairs = c->samples * c->y.height * c->y.width, *in_x = TAKE(long, pairs),
         *in_y = TAKE(long, pairs);
    real *copies = take_copies(1, s.columns, pairs, scratch);
    Matrices m = {.rows = c->y.channels, .columns = s.columns, .alpha = 1};
    m.a = c->y.values, m.a_client = c->y.client, m.a_row = 1, m.a_depths = in_y;
    m.b = c->x.values, m.b_client = c->x.client, m.b_column = 1, m.b_depths = in_x;
    m.out_client = c->w_client, m.out_row = s.groups * s.columns;
    for (long item = first; item < last; item++) {
        long column = item % s.parts * s.size, end = least(column + s.size, s.columns);
        long tap = item / s.parts % s.groups, client = item / s.parts / s.groups;
        m.out = c->w + tap * s.columns;
        if ((m.depth = join(c, tap, 0, c->samples, in_x, in_y)))
            multiply_columns(&m, client, column, end, copies);
        else
            for (long f = 0; f < m.rows; f++)
                memset(m.out + client * m.out_client + f * m.out_row + column, 0,
                       (end - column) * sizeof(real));
    }
}

/* Adds the convolution of x to y, or its transpose of y to x. */
EXPORT int convolve_wide(const Wide *c) {
    Shares s = shares_of(c, 0);
    return share_work(to_images, c, c->clients * s.groups * s.parts, c->threads);
}

/* From x and the gradient in y, writes the gradient of the weights. */
EXPORT int wide_weight_gradient(const Wide *c) {
    Shares s = shares_of(c, 1);
    return share_work(to_filters, c, c->clients * s.groups * s.parts, c->threads);
}
