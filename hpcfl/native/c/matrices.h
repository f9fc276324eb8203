/* A small matrix product for each client: out = beta * out + alpha * a b + bias. */
#pragma once

#include "work.h"

/* The fields are those of `_Matrices` in matrices.py. The rows of `out` are contiguous, and so are
 * the rows or the columns of b. */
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
    /* Where rows are not evenly spaced, their places in memory. Each may be NULL. The last two
     * need a_row and b_column to be 1. */
    const long *a_rows, *out_rows, *a_depths, *b_depths;
} Matrices;

/* How many columns a thread takes at a time, if there are `others` pieces of work for each. The
 * results do not depend on it. */
long columns_at_a_time(long columns, long others, long threads);

/* Scratch memory for products of at most these sizes. `scattered`: some have `a_depths`. */
real *take_copies(int scattered, long columns, long depth, Scratch *scratch);

void multiply_columns(const Matrices *m, long client, long first, long last, real *copies);

/* For many products with one b, all of one client: it is copied once, into `panels`. */
real *take_panels(long columns, long depth, Scratch *scratch);
void fill_panels(const Matrices *m, real *panels);
void multiply_panels(const Matrices *m, const real *panels);
