/* A small matrix product for each client: out = beta * out + alpha * a b + bias.
 *
 * A library of linear algebra first copies both matrices into a form of its own. With a batch of
 * ten, that takes as long as the arithmetic.
 */
#include "work.h"

/* The fields are those of `_Matrices` in matrices.py. The rows of `out` are contiguous, and so are
 * either the rows of b, or the rows of a and the columns of b. */
typedef struct {
    long threads, clients, rows, columns, depth;
    const real *a;
    long a_client, a_row, a_depth;
    const real *b;
    long b_client, b_depth, b_column;
    real *out;
    long out_client, out_row;
    const real *bias; /* [clients, columns]. May be NULL. */
    long bias_client;
    double alpha, beta;
} Matrices;

enum { PART = 256 }; /* A thread takes this many of a client's columns at a time. */
enum { ROWS = 6, VECTORS = REGISTERS / 8, WIDTH = VECTORS * LANES, DEPTH = 128 };
enum { DOT_ROWS = REGISTERS == 16 ? 3 : 5, DOT_COLUMNS = 4, DOT_DEPTH = 1024 };

/* Some rows of `out`, and some of the depth. The first of the depth applies beta and the bias. */
typedef struct {
    const real *a, *b, *bias, *ahead;
    real *out;
    long a_row, a_depth, b_step, out_row, columns, depth;
    real alpha, beta;
} Strip;

INLINE void add_few(const Strip *s, real *out, const real *bias, const real *sums, long count) {
    for (long i = 0; i < count; i++)
        out[i] = s->alpha * sums[i] + (s->beta ? s->beta * out[i] : 0) + (bias ? bias[i] : 0);
}

/* Rows of b, in panels of WIDTH columns, times single numbers of a. */
INLINE void scale_rows(const Strip *s, const int rows) {
    const real *a[ROWS], *b = s->b;
    UNROLL for (int r = 0; r < rows; r++) a[r] = as_it_is(s->a + r * s->a_row);
    const long step = s->a_depth, depth = s->depth;
    for (long column = 0; column < s->columns; column += WIDTH) {
        vector sums[ROWS][VECTORS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = (vector){0};
        const real *end = b + depth * WIDTH;
        long k = 0;
        ROLLED do {
            vector factors[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) factors[v] = AT(b + v * LANES);
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += a[r][k] * factors[v];
            k += step;
        } while ((b += WIDTH) < end);
        real *out = s->out + column, alpha = s->alpha, beta = s->beta;
        const real *bias = s->bias ? s->bias + column : NULL;
        long out_row = s->out_row;
        if (column + WIDTH <= s->columns) {
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < VECTORS; v++) {
                real *to = out + r * out_row + v * LANES;
                vector sum = alpha * sums[r][v];
                if (beta) sum += beta * AT(to);
                if (bias) sum += AT(bias + v * LANES);
                AT(to) = sum;
            }
        } else {
            real last[ROWS][WIDTH];
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) AT(last[r] + v * LANES) = sums[r][v];
            for (int r = 0; r < rows; r++) add_few(s, out + r * out_row, bias, last[r], s->columns - column);
        }
    }
}

/* Rows of a times up to DOT_COLUMNS columns of b, which are `b_step` apart. */
INLINE void dot_rows(const Strip *s, const int rows) {
    const real *a[DOT_ROWS], *b[DOT_COLUMNS], *ahead = s->ahead;
    vector sums[DOT_ROWS][DOT_COLUMNS], factors[DOT_ROWS];
    UNROLL for (int r = 0; r < rows; r++) a[r] = as_it_is(s->a + r * s->a_row);
    UNROLL for (int c = 0; c < DOT_COLUMNS; c++) b[c] = as_it_is(s->b + least(c, s->columns - 1) * s->b_step);
    /* What does not fill a vector comes first, with the other lanes made zero. */
    const long depth = s->depth, odd = (depth - 1) % LANES + 1;
    wholes lanes = first_lanes(odd);
    UNROLL for (int r = 0; r < rows; r++) factors[r] = only(lanes, AT(a[r]));
    UNROLL for (int c = 0; c < DOT_COLUMNS; c++)
        UNROLL for (int r = 0; r < rows; r++) sums[r][c] = factors[r] * only(lanes, AT(b[c]));
    ROLLED for (long k = odd; k < depth; k += LANES) {
        __builtin_prefetch(ahead + k);
        UNROLL for (int r = 0; r < rows; r++) factors[r] = AT(a[r] + k);
        UNROLL for (int c = 0; c < DOT_COLUMNS; c++) {
            vector column = in_register(AT(b[c] + k));
            UNROLL for (int r = 0; r < rows; r++) sums[r][c] += factors[r] * column;
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        quad q[4] = {fold(sums[r][0]), fold(sums[r][1]), fold(sums[r][2]), fold(sums[r][3])};
        transpose_quads(q);
        quad sum = (q[0] + q[1]) + (q[2] + q[3]), *out = (quad *)(s->out + r * s->out_row);
        if (s->columns == DOT_COLUMNS) {
            sum *= s->alpha;
            if (s->beta) sum += s->beta * *out;
            if (s->bias) sum += *(quad *)s->bias;
            *out = sum;
        } else {
            add_few(s, (real *)out, s->bias, (real[]){sum[0], sum[1], sum[2]}, s->columns);
        }
    }
}

#define SIZE(n) \
    case n: \
        if (!dots) scale_rows(strip, n); \
        else if (n <= DOT_ROWS) dot_rows(strip, n); \
        break;

static __attribute__((noinline)) void run_strip(const Strip *strip, int rows, int dots) {
    switch (rows) { SIZE(1) SIZE(2) SIZE(3) SIZE(4) SIZE(5) SIZE(6) }
}

static Strip strip_at(const Matrices *m, long client, long column, long k) {
    Strip s = {.a_row = m->a_row, .a_depth = m->a_depth, .out_row = m->out_row};
    s.a = m->a + client * m->a_client + k * m->a_depth;
    s.b = m->b + client * m->b_client + k * m->b_depth + column * m->b_column;
    s.out = m->out + client * m->out_client + column;
    s.bias = m->bias && !k ? m->bias + client * m->bias_client + column : NULL;
    s.alpha = m->alpha, s.beta = k ? 1 : m->beta;
    return s;
}

static void by_dots(const Matrices *m, long client, long first, long last) {
    long strips = pieces(m->rows, DOT_ROWS), fewer = m->rows / strips, more = m->rows % strips;
    for (long k = 0, depth; k < m->depth; k += depth) {
        depth = next_piece(m->depth - k, DOT_DEPTH);
        for (long column = first; column < last; column += DOT_COLUMNS) {
            Strip s = strip_at(m, client, column, k);
            s.depth = depth, s.b_step = m->b_column, s.columns = least(DOT_COLUMNS, last - column);
            for (long strip = 0; strip < strips; strip++) {
                long rows = fewer + (strip < more);
                /* Each of the first strips fetches one of the next columns into the cache. */
                s.ahead = s.b + (DOT_COLUMNS + strip % DOT_COLUMNS) * s.b_step;
                run_strip(&s, rows, 1);
                s.a += rows * s.a_row, s.out += rows * s.out_row;
            }
        }
    }
}

static void by_panels(const Matrices *m, long client, long first, long last, real *panels) {
    long strips = pieces(m->rows, ROWS), fewer = m->rows / strips, more = m->rows % strips;
    long columns = last - first, full = columns / WIDTH * WIDTH;
    for (long k = 0, depth; k < m->depth; k += depth) {
        depth = next_piece(m->depth - k, DEPTH);
        Strip s = strip_at(m, client, first, k);
        if (m->b_column != 1) {
            for (long j = 0; j < columns; j += WIDTH)
                transpose(s.b + j * m->b_column, m->b_column, least(WIDTH, columns - j), depth,
                          panels + j * depth, WIDTH);
        } else {
            for (long i = 0; i < depth; i++) {
                const real *row = s.b + i * m->b_depth;
                for (long j = 0; j < full; j += WIDTH) {
                    __builtin_prefetch(row + 4 * m->b_depth + j);
                    UNROLL for (int v = 0; v < WIDTH; v += LANES)
                        AT(panels + j * depth + i * WIDTH + v) = AT(row + j + v);
                }
                if (full < columns)
                    memcpy(panels + full * depth + i * WIDTH, row + full, (columns - full) * sizeof(real));
            }
        }
        s.b = panels, s.depth = depth, s.columns = columns;
        for (long strip = 0; strip < strips; strip++) {
            long rows = fewer + (strip < more);
            run_strip(&s, rows, 0);
            s.a += rows * s.a_row, s.out += rows * s.out_row;
        }
    }
}

static void multiply_parts(const void *job, long first, long last, Scratch *scratch) {
    const Matrices *m = job;
    long parts = pieces(m->columns, PART);
    /* Many rows repay a transposed copy of b, unless it has too few columns to fill the panels. */
    int dots = m->b_depth == 1 && m->a_depth == 1 && m->depth >= LANES &&
               (m->rows < 48 || m->columns < 2 * WIDTH);
    real *panels = dots ? NULL : TAKE(real, least(DEPTH, m->depth) * least(PART, m->columns + WIDTH));
    for (long item = first; item < last; item++) {
        long client = item / parts, column = item % parts * PART, end = least(column + PART, m->columns);
        dots ? by_dots(m, client, column, end) : by_panels(m, client, column, end, panels);
    }
}

EXPORT int multiply_matrices(const Matrices *m) {
    return share_work(multiply_parts, m, m->clients * pieces(m->columns, PART), m->threads);
}
