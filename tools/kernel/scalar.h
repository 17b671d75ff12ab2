/* The portable instruction set, and the specification of what the others define.
 *
 * A `reg` holds WIDTH floats and takes + - * and /. A `vec` is the 16 lanes of a sum, in PARTS regs.
 * `words` holds WIDTH unsigned integers, and takes C's operators.
 * The tile sizes decide speed only, never a result. */

#define ISA(name) name##_scalar
#define TARGET
#define WIDTH 1
#define DIRECT_TOKENS 0               /* up to this many tokens, weights are decoded into registers... */
#define DIRECT_ROWS(format, tokens) 1 /* ...this many rows at a time... */
#define DIRECT_PARTS(tokens) PARTS    /* ...and this many regs of each vec */
#define STREAM_TOKENS 0               /* up to this many, a tile goes through its whole rows at once */
#define TWICE_TOKENS 0                /* up to this many, weights are decoded into registers twice */
#define PANEL_ROWS 2                  /* beyond that, this many rows are decoded into the L1 cache */
#define PANEL_TOKENS 96               /* for this many tokens, a slab of which stays in the L2 cache */
#define OUTER_ROWS 2                  /* attention's tile is this many rows by three regs */
#define UNSIGNED_DOTS 0               /* whether dot_step wants biased weights; see bias_of in integer.h */
#define FAST_DOTS NULL                /* or what tells whether this CPU has a dot product instruction */

typedef float reg;
typedef uint32_t words;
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

/* Out of 16 codes, and not yet scaled. */
INLINE reg decode_int8(const uint8_t *codes, int part) { return (int8_t)codes[part]; }

INLINE reg decode_nibbles(const uint8_t *codes, int table, reg scale, int step, int part) {
    int column = column_in(MXFP4, step, part);
    return nibble_values[table][codes[column / 2] >> column % 2 * 4 & 15] * scale;
}

/* The two bytes before `scale` are always readable, for those who would rather load four. */
INLINE reg splat_bf16(const uint8_t *scale) { return read_bf16(scale); }

/* Both write a group's bf16, in the pieces that decode_bf16 loads. */

INLINE void unpack_group(const uint8_t *codes, const uint8_t *high, uint8_t *bf16) {
    ROLLED for (int column = 0; column < GROUP; column++) {
        int place = packed_place(column);
        bf16[2 * column] = codes[place];
        bf16[2 * column + 1] = high[codes[GROUP + place % 32] >> place / 32 * 4 & 15];
    }
}

INLINE void copy_group(const uint8_t *from, uint8_t *bf16) { memcpy(bf16, from, BF16_GROUP); }

/* For integer dot products. */

INLINE reg to_floats(words a) { return (float)(int32_t)a; }

/* Each byte of `indices`, which is under 16, picks a byte of the table. */
INLINE words look_up(const int8_t *table, words indices) {
    words found = 0;
    for (int i = 0; i < 32; i += 8) found |= (words)(uint8_t)table[indices >> i & 15] << i;
    return found;
}

/* Lane r of out[j] is word j of the 16 bytes at p + r * stride. */
INLINE void transpose_runs(const uint8_t *p, size_t stride, words *out) {
    (void)stride;
    memcpy(out, p, 16);
}

/* Adds each lane's four bytes times x's four codes of this step, 0 to 7. The sum need only be right after the last. */
INLINE words dot_step(int largest, int fast, words w, const quantized *x, int step, words sum) {
    (void)largest, (void)fast;
    ROLLED for (int i = 0; i < 4; i++) sum += (words)((int8_t)(w >> 8 * i) * x->codes[4 * step + i]);
    return sum;
}

/* For the 2-bit formats. */

/* dot_step with each lane's own four activations. Where UNSIGNED_DOTS biases the weights, they stay under 128. */
INLINE words dot_lanes(int fast, words w, words x, words sum) {
    (void)fast;
    ROLLED for (int i = 0; i < 32; i += 8) sum += (words)((int8_t)(w >> i) * (int8_t)(x >> i));
    return sum;
}

/* Each byte of `pattern`, a constant, picks a byte of the lane, or zero if it is 0x80. */
INLINE words pick_bytes(words a, uint32_t pattern) {
    words picked = 0;
    UNROLL for (int i = 0; i < 32; i += 8) picked |= pattern >> i & 0x80 ? 0 : (a >> (pattern >> i & 3) * 8 & 255) << i;
    return picked;
}

/* A lane's bytes of `flags` are all alike. Negates its byte i of `a` if they have the bit 4 * high + i. */
INLINE words negate_where(words a, words flags, int high) {
    words result = 0;
    ROLLED for (int i = 0; i < 4; i++)
        result |= (flags >> (4 * high + i) & 1 ? -(a >> 8 * i) : a >> 8 * i) % 256 << 8 * i;
    return result;
}

/* Each lane has two uint16 at `codes`, whose bits `mask << shift` pick two entries. out gets their four words. */
INLINE void look_up_entries(const grid_entry *grid, const uint8_t *codes, int shift, uint64_t mask, words *out) {
    for (int i = 0; i < 2; i++) memcpy(out + 2 * i, grid + (read_uint16(codes + 2 * i) >> shift & mask), 8);
}

#include "operations.h"
