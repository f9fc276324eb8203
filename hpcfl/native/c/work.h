/* Sharing a kernel's work among threads, and each thread's scratch memory.
 *
 * One thread computes each result, in a fixed order, so the bits depend on neither the timing nor
 * the number of threads.
 */
#pragma once

#include <setjmp.h>
#include <stdlib.h>

#include "vector.h"

enum { MOST_BLOCKS = 24, CACHE_LINE = 64 };

typedef struct {
    void *blocks[MOST_BLOCKS];
    int used;
    jmp_buf *no_memory;
} Scratch;

/* Zeroed and aligned. It is freed when the thread's work ends. */
static inline void *take(Scratch *scratch, size_t bytes) {
    void *block;
    if (scratch->used == MOST_BLOCKS || posix_memalign(&block, CACHE_LINE, bytes ? bytes : 1))
        longjmp(*scratch->no_memory, 1);
    return scratch->blocks[scratch->used++] = memset(block, 0, bytes);
}
#define TAKE(type, count) ((type *)take(scratch, sizeof(type) * (size_t)(count)))

/* Does the items from `first` up to `last`. */
typedef void Work(const void *job, long first, long last, Scratch *scratch);

/* Returns 1 if memory ran out, and otherwise 0. */
int share_work(Work *work, const void *job, long items, long threads);
