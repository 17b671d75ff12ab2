/* NEON: 32 registers of 4 floats. scalar.h says what each definition means.
 *
 * Apple's cores start four vector operations a cycle, of any kind, so a decoder costs what it counts. */

#define ISA(name) name##_neon
#define TARGET
#define WIDTH 4
#define DIRECT_TOKENS 4
#define DIRECT_ROWS(format, tokens) ((tokens) == 1 ? 2 : 1)
#define DIRECT_PARTS(tokens) PARTS
#define STREAM_TOKENS 4
#define TWICE_TOKENS 0
#define PANEL_ROWS 6
#define PANEL_TOKENS 96
#define OUTER_ROWS 8
#define UNSIGNED_DOTS 0
#define FAST_DOTS has_sdot

typedef float32x4_t reg;
typedef uint32x4_t words;
typedef struct {
    reg part[PARTS];
} vec;

INLINE reg splat(float x) { return vdupq_n_f32(x); }
INLINE reg load(const float *p) { return vld1q_f32(p); }
INLINE void store(float *p, reg a) { vst1q_f32(p, a); }
INLINE reg fused(reg a, reg b, reg c) { return vfmaq_f32(c, a, b); }
INLINE reg bits_to_exponent(reg a) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23)); }
INLINE reg if_less(reg a, reg b, reg then, reg otherwise) { return vbslq_f32(vcltq_f32(a, b), then, otherwise); }

INLINE void add_sums(const vec *v, float *to) {
    reg fours[4];
    UNROLL for (int i = 0; i < 4; i++) fours[i] = (v[i].part[0] + v[i].part[2]) + (v[i].part[1] + v[i].part[3]);
    store(to, load(to) + vpaddq_f32(vpaddq_f32(fours[0], fours[1]), vpaddq_f32(fours[2], fours[3])));
}

INLINE reg decode_bf16(const uint8_t *codes, int step, int part) {
    uint32x4_t both = vreinterpretq_u32_u8(vld1q_u8(codes + 16 * part));
    return vreinterpretq_f32_u32(step ? vandq_u32(both, vdupq_n_u32(0xffff0000)) : vshlq_n_u32(both, 16));
}

/* Lookup indices that put byte j at the top of a lane, and byte 16 + j beneath it, for j = a, b, c and d. An index
 * beyond the table gives zero, so a table of one register leaves the second out. */
INLINE uint8x16_t to_top_of_lanes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return vreinterpretq_u8_u32((uint32x4_t){a, b, c, d} * 0x01010000 + 0x00108080);
}

/* A code at the top of a lane is a fixed-point number with 24 fraction bits, which saves widening it twice. */
INLINE reg decode_int8(const uint8_t *codes, int part) {
    uint8x16_t indices = to_top_of_lanes(4 * part, 4 * part + 1, 4 * part + 2, 4 * part + 3);
    return vcvtq_n_f32_s32(vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(codes), indices)), 24);
}

/* 14 operations for 32 weights: two for the nibbles, four lookups of the weights' two bytes, eight to place them. */
INLINE reg decode_nibbles(const uint8_t *codes, int table, reg scale, int step, int part) {
    uint8x16_t both = vld1q_u8(codes), nibbles = part / 2 ? vshrq_n_u8(both, 4) : vandq_u8(both, vdupq_n_u8(15));
    uint8x16_t low = vld1q_u8(nibble_bytes[table][0]), high = vld1q_u8(nibble_bytes[table][1]);
    uint8x16x2_t bytes = {{vqtbl1q_u8(high, nibbles), vqtbl1q_u8(low, nibbles)}};
    uint32_t first = 8 * step + part % 2 * 2;
    return vreinterpretq_f32_u8(vqtbl2q_u8(bytes, to_top_of_lanes(first, first + 4, first + 1, first + 5))) * scale;
}

INLINE reg splat_bf16(const uint8_t *scale) {
    uint16_t bits;
    memcpy(&bits, scale, 2);
    return vreinterpretq_f32_u32(vshll_n_u16(vdup_n_u16(bits), 16));
}

INLINE void unpack_group(const uint8_t *codes, const uint8_t *high_of, uint8_t *bf16) {
    UNROLL for (int p = 0; p < PARTS; p++) {
        uint8x16_t low = vld1q_u8(codes + 16 * p), both = vld1q_u8(codes + GROUP + p % 2 * 16);
        uint8x16_t high = vqtbl1q_u8(vld1q_u8(high_of), p / 2 ? vshrq_n_u8(both, 4) : vandq_u8(both, vdupq_n_u8(15)));
        vst1q_u8(bf16 + 16 * p, vzip1q_u8(low, high));
        vst1q_u8(bf16 + 64 + 16 * p, vzip2q_u8(low, high));
    }
}

INLINE void copy_group(const uint8_t *from, uint8_t *bf16) {
    UNROLL for (int i = 0; i < BF16_GROUP; i += 16) vst1q_u8(bf16 + i, vld1q_u8(from + i));
}

INLINE reg to_floats(words a) { return vcvtq_f32_s32(vreinterpretq_s32_u32(a)); }

INLINE words look_up(const int8_t *table, words indices) {
    return vreinterpretq_u32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_u32(indices)));
}

INLINE void transpose_runs(const uint8_t *p, size_t stride, words *out) {
    words a[4];
    UNROLL for (int i = 0; i < 4; i++) a[i] = vreinterpretq_u32_u8(vld1q_u8(p + i * stride));
    words low02 = vzip1q_u32(a[0], a[2]), high02 = vzip2q_u32(a[0], a[2]);
    words low13 = vzip1q_u32(a[1], a[3]), high13 = vzip2q_u32(a[1], a[3]);
    out[0] = vzip1q_u32(low02, low13), out[1] = vzip2q_u32(low02, low13);
    out[2] = vzip1q_u32(high02, high13), out[3] = vzip2q_u32(high02, high13);
    UNROLL for (int i = 0; i < 4; i++) __asm__("" : "+w"(out[i])); /* or clang stores them half by half */
}

/* Written out, so that the library builds for any ARM CPU and still uses sdot where there is one. */
#if defined(__ARM_FEATURE_DOTPROD)
#define ALLOW_SDOT
#elif defined(__clang__)
#define ALLOW_SDOT ".arch_extension dotprod\n"
#else
#define ALLOW_SDOT ".arch armv8.2-a+crc+dotprod\n"
#endif
#define SDOT_CASE(lane)                                                                                            \
    case lane:                                                                                                     \
        __asm__(ALLOW_SDOT "sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(w), "w"(codes));               \
        break;

INLINE words dot_lanes(int fast, words w, words x, words sum) {
    if (fast) {
        __asm__(ALLOW_SDOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
        return sum;
    }
    int8x16_t a = vreinterpretq_s8_u32(w), b = vreinterpretq_s8_u32(x);
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(sum), pairs));
}

INLINE words dot_step(int largest, int fast, words w, const quantized *x, int step, words sum) {
    (void)largest;
    if (fast) {
        int8x16_t codes = vld1q_s8(x->codes + step / 4 * 16);
        switch (step % 4) { SDOT_CASE(0) SDOT_CASE(1) SDOT_CASE(2) SDOT_CASE(3) }
        return sum;
    }
    return dot_lanes(0, w, vdupq_n_u32((uint32_t)read_int32((const uint8_t *)x->codes + 4 * step)), sum);
}

INLINE words pick_bytes(words a, uint32_t pattern) {
    uint8x16_t indices = vreinterpretq_u8_u32((words){0, 4, 8, 12} * 0x01010101 + pattern);
    return vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(a), indices));
}

INLINE words negate_where(words a, words flags, int high) {
    words bits = vdupq_n_u32(0x08040201u << 4 * high);
    uint8x16_t negative = vtstq_u8(vreinterpretq_u8_u32(flags), vreinterpretq_u8_u32(bits));
    __asm__("" : "+w"(negative)); /* or clang compares twice */
    return vreinterpretq_u32_u8(vsubq_u8(veorq_u8(vreinterpretq_u8_u32(a), negative), negative));
}

INLINE void look_up_entries(const grid_entry *grid, const uint8_t *codes, int shift, uint64_t mask, words *out) {
    const grid_entry *entries[8];
    find_entries(grid, codes, shift, mask, entries), find_entries(grid, codes + 8, shift, mask, entries + 4);
    UNROLL for (int half = 0; half < 2; half++) {
        words a[4];
        UNROLL for (int i = 0; i < 4; i++) a[i] = vreinterpretq_u32_u64(vld1q_u64(entries[2 * i + half]));
        words even = vzip1q_u32(a[0], a[2]), odd = vzip1q_u32(a[1], a[3]);
        out[2 * half] = vzip1q_u32(even, odd), out[2 * half + 1] = vzip2q_u32(even, odd);
    }
}

#include "operations.h"
