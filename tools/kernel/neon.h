/* NEON: 32 registers of 4 floats. scalar.h says what each definition means.
 *
 * Apple's cores start four vector operations a cycle, of any kind, so a decoder costs what it counts. */

#define ISA(name) name##_neon
#define TARGET
#define WIDTH 4
#define DIRECT_TOKENS 4
#define DIRECT_ROWS(format, tokens) ((tokens) == 1 ? 2 : 1)
#define PANEL_ROWS 6
#define OUTER_ROWS 8

typedef float32x4_t reg;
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
INLINE reg decode_int8(const uint8_t *codes, const uint8_t *scale, int step, int part) {
    uint16_t bits;
    memcpy(&bits, scale, 2);
    uint8x16_t indices = to_top_of_lanes(4 * part, 4 * part + 1, 4 * part + 2, 4 * part + 3);
    int32x4_t at_top = vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(codes + 16 * step), indices));
    return vcvtq_n_f32_s32(at_top, 24) * vreinterpretq_f32_u32(vshll_n_u16(vdup_n_u16(bits), 16));
}

/* 14 operations for 32 weights: two for the nibbles, four lookups of the weights' two bytes, eight to place them. */
INLINE reg decode_mxfp4(const uint8_t *codes, uint8_t scale, int step, int part) {
    uint8x16_t both = vld1q_u8(codes), nibbles = part / 2 ? vshrq_n_u8(both, 4) : vandq_u8(both, vdupq_n_u8(15));
    uint8x16_t low = vld1q_u8(mxfp4_bytes[scale][0]), high = vld1q_u8(mxfp4_bytes[scale][1]);
    uint8x16x2_t bytes = {{vqtbl1q_u8(high, nibbles), vqtbl1q_u8(low, nibbles)}};
    uint32_t first = 8 * step + part % 2 * 2;
    return vreinterpretq_f32_u8(vqtbl2q_u8(bytes, to_top_of_lanes(first, first + 4, first + 1, first + 5)));
}

#include "operations.h"
