/* A library of linear algebra first copies both matrices into a form of its own. With a batch of
 * ten, that takes as long as the arithmetic. These products copy less, and with few rows nothing.
 */
#include "matrices.h"

enum { ROWS = 6, VECTORS = REGISTERS / 8, WIDTH = VECTORS * LANES, DEPTH = 128, PART = 256 };
enum { DOT_ROWS = REGISTERS == 16 ? 3 : 5, DOT_COLUMNS = 4, DOT_DEPTH = 1024, MANY_ROWS = 240 };

/* A few rows of `out`, and some of the depth. The first of the depth applies beta and the bias. */
typedef struct {
    const real *a[ROWS], *b, *bias, *ahead;
    real *out[ROWS];
    long a_depth, b_column, columns, depth;
    real alpha, beta;
} Strip;

/* The columns that do not fill a tile. */
static void add_few(const Strip *s, long row, long column, const real *sums) {
    real *out = s->out[row] + column;
    long count = s->columns - column, i = 0;
    for (; i + 4 <= count; i += 4) {
        quad sum = s->alpha * *(quad *)(sums + i);
        if (s->beta) sum += s->beta * *(quad *)(out + i);
        if (s->bias) sum += *(quad *)(s->bias + column + i);
        *(quad *)(out + i) = sum;
    }
    ROLLED for (; i < count; i++)
        out[i] = s->alpha * sums[i] + (s->beta ? s->beta * out[i] : 0) +
                 (s->bias ? s->bias[column + i] : 0);
}

/* Rows of b, in panels of WIDTH columns, times single numbers of a. */
INLINE void scale_rows(const Strip *s, const int rows) {
    const real *a[ROWS], *b = s->b;
    UNROLLED(r, rows) a[r] = as_it_is(s->a[r]);
    const long step = s->a_depth, depth = s->depth;
    for (long column = 0; column < s->columns; column += WIDTH) {
        vector sums[ROWS][VECTORS];
        UNROLLED(r, rows) {
            __builtin_prefetch(s->out[r] + column + 2 * WIDTH);
            UNROLLED(v, VECTORS) sums[r][v] = (vector){0};
        }
        const real *end = b + depth * WIDTH;
        long k = 0;
        ROLLED do {
            vector factors[VECTORS];
            UNROLLED(v, VECTORS) factors[v] = AT(b + v * LANES);
            UNROLLED(r, rows)
                UNROLLED(v, VECTORS) sums[r][v] += a[r][k] * factors[v];
            k += step;
        } while ((b += WIDTH) < end);
        if (column + WIDTH <= s->columns) {
            const real alpha = s->alpha, beta = s->beta, *bias = s->bias;
            UNROLLED(r, rows) {
                real *out = s->out[r] + column;
                UNROLLED(v, VECTORS) {
                    vector sum = alpha * sums[r][v];
                    if (beta) sum += beta * AT(out + v * LANES);
                    if (bias) sum += AT(bias + column + v * LANES);
                    AT(out + v * LANES) = sum;
                }
            }
        } else {
            real last[ROWS][WIDTH];
            UNROLLED(r, rows)
                UNROLLED(v, VECTORS) AT(last[r] + v * LANES) = sums[r][v];
            for (int r = 0; r < rows; r++) add_few(s, r, column, last[r]);
        }
    }
}

/* Rows of a times up to DOT_COLUMNS columns of b. */
INLINE void dot_rows(const Strip *s, const int rows) {
    const real *a[DOT_ROWS], *b[DOT_COLUMNS], *ahead = s->ahead;
    vector sums[DOT_ROWS][DOT_COLUMNS], factors[DOT_ROWS];
    UNROLLED(r, rows) a[r] = as_it_is(s->a[r]);
    UNROLLED(c, DOT_COLUMNS) b[c] = as_it_is(s->b + least(c, s->columns - 1) * s->b_column);
    /* What does not fill a vector comes first, with the other lanes made zero. */
    const long depth = s->depth, odd = (depth - 1) % LANES + 1;
    wholes lanes = first_lanes(odd);
    UNROLLED(r, rows) factors[r] = only(lanes, AT(a[r]));
    UNROLLED(c, DOT_COLUMNS)
        UNROLLED(r, rows) sums[r][c] = factors[r] * only(lanes, AT(b[c]));
    ROLLED for (long k = odd; k < depth; k += LANES) {
        __builtin_prefetch(ahead + k);
        UNROLLED(r, rows) factors[r] = AT(a[r] + k);
        UNROLLED(c, DOT_COLUMNS) {
            vector column = in_register(AT(b[c] + k));
            UNROLLED(r, rows) sums[r][c] += factors[r] * column;
        }
    }
    quad totals[DOT_ROWS];
    UNROLLED(r, rows) {
        quad q[4] = {fold(sums[r][0]), fold(sums[r][1]), fold(sums[r][2]), fold(sums[r][3])};
        transpose_quads(q);
        totals[r] = (q[0] + q[1]) + (q[2] + q[3]);
    }
    UNROLLED(r, rows) add_few(s, r, 0, (real *)&totals[r]);
}

#define SIZE(n) \
    case n: \
        if (!dots) \
            scale_rows(strip, n); \
        else if (n <= DOT_ROWS) \
            dot_rows(strip, n); \
        break;

static __attribute__((noinline)) void run_strip(const Strip *strip, int rows, int dots) {
    switch (rows) { SIZE(1) SIZE(2) SIZE(3) SIZE(4) SIZE(5) SIZE(6) }
}

INLINE long place(const long *places, long step, long index) {
    return places ? places[index] : index * step;
}

/* The rows from `first` up to `last`, in nearly equal strips. `a` is at row 0, and `a_row` its
 * step. */
INLINE void run_strips(const Matrices *m, Strip *s, const real *a, long a_row, real *out,
                       long first, long last, const int dots) {
    long strips = pieces(last - first, dots ? DOT_ROWS : ROWS), rows = dots ? DOT_ROWS : ROWS;
    if (strips * (rows - 1) >= last - first) rows = pieces(last - first, strips);
    long full = last - first - strips * (rows - 1);
    for (long strip = 0; strip < strips; strip++) {
        rows -= strip == full;
        for (long r = 0; r < rows; r++, first++) {
            s->a[r] = a + place(m->a_rows, a_row, first);
            s->out[r] = out + place(m->out_rows, m->out_row, first);
        }
        /* Each of the first strips fetches one of the next columns into the cache. */
        if (dots) s->ahead = s->b + (DOT_COLUMNS + strip % DOT_COLUMNS) * s->b_column;
        run_strip(s, rows, dots);
    }
}

INLINE void begin(const Matrices *m, Strip *s, long client, long column, long k) {
    s->bias = m->bias && !k ? m->bias + client * m->bias_client + column : NULL;
    s->alpha = m->alpha, s->beta = k ? 1 : m->beta;
}

static void by_dots(const Matrices *m, long client, long first, long last) {
    Strip s = {.b_column = m->b_column};
    for (long k = 0; k < m->depth; k += s.depth) {
        s.depth = next_piece(m->depth - k, DOT_DEPTH);
        for (long column = first; column < last; column += DOT_COLUMNS) {
            begin(m, &s, client, column, k);
            s.b = m->b + client * m->b_client + column * m->b_column + k;
            s.columns = least(DOT_COLUMNS, last - column);
            run_strips(m, &s, m->a + client * m->a_client + k, m->a_row,
                       m->out + client * m->out_client + column, 0, m->rows, 1);
        }
    }
}

/* Some of b, from depth `k` on, as [panel][depth][WIDTH]. */
static void copy_panels(const Matrices *m, const real *b, long k, long depth, long columns,
                        real *panels) {
    if (m->b_column != 1) {
        for (long j = 0; j < columns; j += WIDTH)
            transpose(b + j * m->b_column + k, m->b_column, least(WIDTH, columns - j), depth,
                      panels + j * depth, WIDTH);
        return;
    }
    long full = columns / WIDTH * WIDTH;
    for (long i = 0; i < depth; i++) {
        const real *row = b + place(m->b_depths, m->b_depth, k + i);
        const real *ahead = b + place(m->b_depths, m->b_depth, least(k + i + 4, m->depth - 1));
        for (long j = 0; j < full; j += WIDTH) {
            __builtin_prefetch(ahead + j);
            UNROLL for (int v = 0; v < WIDTH; v += LANES)
                AT(panels + j * depth + i * WIDTH + v) = AT(row + j + v);
        }
        if (full < columns)
            memcpy(panels + full * depth + i * WIDTH, row + full, (columns - full) * sizeof(real));
    }
}

INLINE long room_for_panels(long columns, long depth) {
    return least(DEPTH, depth) * least(PART, pieces(columns, WIDTH) * WIDTH);
}

static void by_panels(const Matrices *m, long client, long first, long last, real *panels) {
    const real *a = m->a + client * m->a_client;
    real *out = m->out + client * m->out_client + first;
    real *copy = panels + room_for_panels(m->columns, m->depth);
    Strip s = {.b = panels, .columns = last - first, .a_depth = m->a_depth};
    for (long k = 0; k < m->depth; k += s.depth) {
        s.depth = next_piece(m->depth - k, DEPTH);
        begin(m, &s, client, first, k);
        copy_panels(m, m->b + client * m->b_client + first * m->b_column, k, s.depth, s.columns,
                    panels);
        if (!m->a_depths) {
            run_strips(m, &s, a + k * m->a_depth, m->a_row, out, 0, m->rows, 0);
            continue;
        }
        s.a_depth = MANY_ROWS; /* An odd number of cache lines. */
        for (long row = 0; row < m->rows; row += MANY_ROWS) {
            long rows = least(MANY_ROWS, m->rows - row);
            for (long i = 0; i < s.depth; i++)
                memcpy(copy + i * MANY_ROWS, a + m->a_depths[k + i] + row, rows * sizeof(real));
            run_strips(m, &s, copy - row, 1, out, row, row + rows, 0);
        }
    }
}

real *take_panels(long columns, long depth, Scratch *scratch) {
    return TAKE(real, depth * pieces(columns, WIDTH) * WIDTH);
}

void fill_panels(const Matrices *m, real *panels) {
    copy_panels(m, m->b, 0, m->depth, m->columns, panels);
}

void multiply_panels(const Matrices *m, const real *panels) {
    Strip s = {.a_depth = m->a_depth, .depth = m->depth};
    for (long column = 0; column < m->columns; column += WIDTH) {
        begin(m, &s, 0, column, 0);
        s.b = panels + column * m->depth, s.columns = least(WIDTH, m->columns - column);
        run_strips(m, &s, m->a, m->a_row, m->out + column, 0, m->rows, 0);
    }
}

long columns_at_a_time(long columns, long others, long threads) {
    long parts = most(pieces(columns, PART), pieces(threads, others));
    return pieces(pieces(columns, parts), WIDTH) * WIDTH;
}

real *take_copies(int scattered, long columns, long depth, Scratch *scratch) {
    return TAKE(real, room_for_panels(columns, depth) +
                          (scattered ? least(DEPTH, depth) * MANY_ROWS : 0));
}

void multiply_columns(const Matrices *m, long client, long first, long last, real *copies) {
    /* Many rows repay a transposed copy of b, unless it has too few columns to fill the panels. */
    int dots = m->b_depth == 1 && m->a_depth == 1 && m->depth >= LANES &&
               (m->rows < 48 || m->columns < 2 * WIDTH);
    dots ? by_dots(m, client, first, last) : by_panels(m, client, first, last, copies);
}

static void multiply_parts(const void *job, long first, long last, Scratch *scratch) {
    const Matrices *m = job;
    long size = columns_at_a_time(m->columns, m->clients, m->threads),
         parts = pieces(m->columns, size);
    real *copies = take_copies(0, m->columns, m->depth, scratch);
    for (long item = first; item < last; item++) {
        long column = item % parts * size;
        multiply_columns(m, item / parts, column, least(column + size, m->columns), copies);
    }
}

EXPORT int multiply_matrices(const Matrices *m) {
    long size = columns_at_a_time(m->columns, m->clients, m->threads);
    return share_work(multiply_parts, m, m->clients * pieces(m->columns, size), m->threads);
}
