/* Runs kernels for test_builds.py, in a process that may be sanitised or emulated.
 *
 * A request has the kernel's name, the job, its blocks of memory, and the job's pointers into them.
 * The answer is the blocks again. Each has exactly its own size, so that an overrun is noticed.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static long number(void) {
    long value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
    return value;
}

static char *bytes(long size) {
    char *block = malloc(size);
    if (fread(block, 1, size, stdin) != (size_t)size) exit(1);
    return block;
}

int main(void) {
    for (;;) {
        char *name = bytes(number()), *job = bytes(number()), *blocks[16];
        long sizes[16], count = number();
        for (long i = 0; i < count; i++) blocks[i] = bytes(sizes[i] = number());
        for (long left = number(); left; left--) {
            long field = number(), block = number(), offset = number();
            *(char **)(job + field) = blocks[block] + offset;
        }
        int (*kernel)(void *) = (int (*)(void *))dlsym(dlopen(NULL, RTLD_NOW), name);
        if (kernel(job)) return 1;
        for (long i = 0; i < count; i++) fwrite(blocks[i], 1, sizes[i], stdout), free(blocks[i]);
        fflush(stdout);
        free(name), free(job);
    }
}
