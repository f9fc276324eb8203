#include "work.h"

static __attribute__((noinline)) int attempt(Work *work, const void *job, long first, long last,
                                             Scratch *scratch) {
    if (setjmp(*scratch->no_memory)) return 1;
    work(job, first, last, scratch);
    return 0;
}

int share_work(Work *work, const void *job, long items, long threads) {
    long parts = least(threads, items);
    int failed = 0;
    /* torch has loaded the same OpenMP library, so these are its threads. */
#pragma omp parallel for num_threads(threads) if (parts > 1) schedule(static, 1) \
    reduction(| : failed)
    for (long part = 0; part < parts; part++) {
        jmp_buf no_memory;
        Scratch scratch = {.no_memory = &no_memory};
        failed |= attempt(work, job, items * part / parts, items * (part + 1) / parts, &scratch);
        while (scratch.used) free(scratch.blocks[--scratch.used]);
    }
    return failed;
}

/* Whether the compiler had OpenMP. Without it, one thread does all the parts. */
EXPORT int has_threads(void) {
#ifdef _OPENMP
    return 1;
#else
    return 0;
#endif
}
