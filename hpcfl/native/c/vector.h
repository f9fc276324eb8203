/* Vectors of numbers, in the notation that GCC and Clang share.
 *
 * The kernels are compiled once for each instruction set and precision, with REAL_BITS (32 or 64),
 * VECTOR_BITS and REGISTERS defined on the command line. Nothing else differs between the builds.
 */
#pragma once

#include <stdint.h>
#include <string.h>

#if REAL_BITS == 32
typedef float real;
typedef int32_t whole;
#define ROOT __builtin_sqrtf
#else
typedef double real;
typedef int64_t whole;
#define ROOT __builtin_sqrt
#endif

#define LANES (VECTOR_BITS / REAL_BITS)
#define ANYWHERE(bytes) __attribute__((vector_size(bytes), aligned(1), may_alias))
typedef real vector ANYWHERE(VECTOR_BITS / 8);
typedef whole wholes ANYWHERE(VECTOR_BITS / 8); /* Comparisons give -1 or 0 in each lane. */
typedef real quad ANYWHERE(4 * sizeof(real));
typedef whole quad_lanes ANYWHERE(4 * sizeof(real));

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLLED(i, count) UNROLL for (int i = 0; i < (count); i++)
#define ROLLED _Pragma("GCC unroll 1")
#define AT(pointer) (*(vector *)(pointer))

#ifdef __clang__
#define SHUFFLE(lanes, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(lanes, a, b, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
#endif

#define FROM_2(n, step) (n), (n) + (step)
#define FROM_4(n, step) FROM_2(n, step), FROM_2((n) + 2 * (step), step)
#define FROM_8(n, step) FROM_4(n, step), FROM_4((n) + 4 * (step), step)
#define FROM_16(n, step) FROM_8(n, step), FROM_8((n) + 8 * (step), step)
#if LANES == 2
#define FROM FROM_2
#elif LANES == 4
#define FROM FROM_4
#elif LANES == 8
#define FROM FROM_8
#else
#define FROM FROM_16
#endif

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long pieces(long count, long size) { return (count + size - 1) / size; }

/* The size of the next piece, when `left` things go in nearly equal pieces of at most `size`. */
INLINE long next_piece(long left, long size) { return pieces(left, pieces(left, size)); }

INLINE wholes first_lanes(long count) { return (wholes){FROM(0, 1)} < (whole)count; }
INLINE vector only(wholes lanes, vector v) { return (vector)(lanes & (wholes)v); }
INLINE wholes choose(wholes lanes, wholes a, wholes b) { return (lanes & a) | (~lanes & b); }
INLINE vector even_lanes(vector a, vector b) { return SHUFFLE(wholes, a, b, FROM(0, 2)); }
INLINE vector odd_lanes(vector a, vector b) { return SHUFFLE(wholes, a, b, FROM(1, 2)); }

/* Or GCC reads the vector from memory again at each use. */
INLINE vector in_register(vector v) {
#if defined(__AVX2__) && (VECTOR_BITS <= 256 || defined(__AVX512F__))
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* Or GCC takes the address apart, and adds it up again inside the loop. */
INLINE real *as_it_is(const real *pointer) {
    __asm__("" : "+r"(pointer));
    return (real *)pointer;
}

/* Four partial sums of a vector's lanes. */
INLINE quad fold(vector v) {
#if LANES == 2
    return (quad){v[0], v[1], 0, 0};
#else
    quad sum = {v[0], v[1], v[2], v[3]};
    UNROLL for (int i = 4; i < LANES; i += 4)
        sum += (quad){v[i], v[i + 1], v[i + 2], v[i + 3]};
    return sum;
#endif
}

INLINE real sum_of_lanes(vector v) {
    quad q = fold(v);
    q += SHUFFLE(quad_lanes, q, q, 2, 3, 0, 1);
    return q[0] + q[1];
}

INLINE void transpose_quads(quad q[4]) {
    quad a = SHUFFLE(quad_lanes, q[0], q[1], 0, 4, 1, 5);
    quad b = SHUFFLE(quad_lanes, q[0], q[1], 2, 6, 3, 7);
    quad c = SHUFFLE(quad_lanes, q[2], q[3], 0, 4, 1, 5);
    quad d = SHUFFLE(quad_lanes, q[2], q[3], 2, 6, 3, 7);
    q[0] = SHUFFLE(quad_lanes, a, c, 0, 1, 4, 5);
    q[1] = SHUFFLE(quad_lanes, a, c, 2, 3, 6, 7);
    q[2] = SHUFFLE(quad_lanes, b, d, 0, 1, 4, 5);
    q[3] = SHUFFLE(quad_lanes, b, d, 2, 3, 6, 7);
}

/* to[column * to_step + row] = from[row * from_step + column], column after column. */
static inline void transpose(const real *from, long from_step, long rows, long columns, real *to,
                             long to_step) {
    if (rows < 4 || columns < 4) {
        for (long column = 0; column < columns; column++)
            for (long row = 0; row < rows; row++)
                to[column * to_step + row] = from[row * from_step + column];
        return;
    }
    for (long r = 0; r < rows; r += 4) {
        for (long c = 0; c < columns; c += 4) {
            /* The last block overlaps the one before it. */
            long row = least(r, rows - 4), column = least(c, columns - 4);
            quad q[4];
            UNROLLED(i, 4) q[i] = *(quad *)(from + (row + i) * from_step + column);
            transpose_quads(q);
            UNROLLED(i, 4) *(quad *)(to + (column + i) * to_step + row) = q[i];
        }
    }
}
