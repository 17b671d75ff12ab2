/* The portable instruction set, and the specification of what the others define.
 *
 * A `reg` holds WIDTH floats and takes + - * and /. A `vec` is the 16 lanes of a sum, in PARTS regs.
 * The tile sizes decide speed only, never a result. */

#define ISA(name) name##_scalar
#define TARGET
#define WIDTH 1
#define DIRECT_TOKENS 0               /* up to this many tokens, weights are decoded into registers... */
#define DIRECT_ROWS(format, tokens) 1 /* ...this many rows at a time */
#define PANEL_ROWS 2                  /* beyond that, this many rows are decoded into the L1 cache */
#define OUTER_ROWS 2                  /* attention's tile is this many rows by three regs */

typedef float reg;
typedef struct {
    reg part[PARTS];
} vec;

INLINE reg splat(float x) { return x; }
INLINE reg load(const float *p) { return *p; }
INLINE void store(float *p, reg a) { *p = a; }
INLINE reg if_less(reg a, reg b, reg then, reg otherwise) { return a < b ? then : otherwise; }

/* The float whose exponent field is the low bits of `a`. */
INLINE reg bits_to_exponent(reg a) { return from_bits(to_bits(a) << 23); }

#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(WITH_NEON)
INLINE reg fused(reg a, reg b, reg c) { return __builtin_fmaf(a, b, c); }
#else
/* Round the exact sum to an odd double, from which rounding to a float cannot go the wrong way. */
static __attribute__((noinline, cold)) float round_sum_once(double product, double c) {
    double sum = product + c, from_c = sum - product, error = (product - (sum - from_c)) + (c - from_c);
    uint64_t bits;
    memcpy(&bits, &sum, 8);
    if ((error < 0 || error > 0) && !(bits & 1)) bits = (error > 0) == (sum > 0) ? bits + 1 : bits - 1;
    memcpy(&sum, &bits, 8);
    return (float)sum;
}

/* a b + c, rounded once. The product is exact in a double. Rounding the sum twice can differ only where the
 * double lies halfway between two floats, and then its low 28 bits are zero. */
INLINE reg fused(reg a, reg b, reg c) {
    double product = (double)a * b, sum = product + c;
    uint64_t bits;
    memcpy(&bits, &sum, 8);
    float rounded = (float)sum;
    return __builtin_expect(!(bits & 0xfffffff) && rounded != sum, 0) ? round_sum_once(product, c) : rounded;
}
#endif

/* to[i] += the sum of v[i]'s lanes, for four vecs. */
INLINE void add_sums(const vec *v, float *to) {
    ROLLED for (int i = 0; i < 4; i++) {
        const float *c = v[i].part;
        float four[4];
        for (int j = 0; j < 4; j++) four[j] = (c[j] + c[j + 8]) + (c[j + 4] + c[j + 12]);
        to[i] += (four[0] + four[1]) + (four[2] + four[3]);
    }
}

/* One reg of weights, out of the 32 at `codes`: `step` is 0 or 1, and column_in gives the order. Both are constants
 * wherever these are called, and the compiler shares whatever two regs have in common. */

INLINE reg decode_bf16(const uint8_t *codes, int step, int part) {
    return read_bf16(codes + 2 * column_in(BF16, step, part));
}

/* The two bytes before `scale` are always readable, for those who would rather load four. */
INLINE reg decode_int8(const uint8_t *codes, const uint8_t *scale, int step, int part) {
    return (int8_t)codes[column_in(INT8, step, part)] * read_bf16(scale);
}

INLINE reg decode_mxfp4(const uint8_t *codes, uint8_t scale, int step, int part) {
    int column = column_in(MXFP4, step, part);
    return mxfp4_values[scale][codes[column / 2] >> column % 2 * 4 & 15];
}

#include "operations.h"
