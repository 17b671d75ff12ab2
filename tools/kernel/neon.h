/* NEON: 32 registers of 4 floats. scalar.h says what each definition means.
 *
 * Apple's cores start four vector operations a cycle, of any kind, so a decoder costs what it counts. */

#define ISA(name) name##_neon
#define TARGET
#define WIDTH 4
#define DIRECT_TOKENS 4
#define DIRECT_ROWS(tokens) ((tokens) <= 2 ? 2 : 1)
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

INLINE void split_floats(const float *x, vec *pair) {
    UNROLL for (int p = 0; p < PARTS; p++) {
        reg a = load(x + 8 * p), b = load(x + 8 * p + 4);
        pair[0].part[p] = vuzp1q_f32(a, b);
        pair[1].part[p] = vuzp2q_f32(a, b);
    }
}

INLINE void decode_bf16(const uint8_t *codes, vec *pair) {
    UNROLL for (int p = 0; p < PARTS; p++) {
        uint32x4_t both = vreinterpretq_u32_u8(vld1q_u8(codes + 16 * p));
        pair[0].part[p] = vreinterpretq_f32_u32(vshlq_n_u32(both, 16));
        pair[1].part[p] = vreinterpretq_f32_u32(vandq_u32(both, vdupq_n_u32(0xffff0000)));
    }
}

/* Lookup indices that put byte j at the top of lane j's float, and byte 16 + j beneath it. An index beyond the
 * table gives zero, so a table of one register leaves the second out. */
INLINE uint8x16_t to_top_of_lanes(int part) {
    static const uint32_t first[4] = {0x00108080, 0x01118080, 0x02128080, 0x03138080};
    return vreinterpretq_u8_u32(vaddq_u32(vld1q_u32(first), vdupq_n_u32(0x04040000u * part)));
}

/* 14 operations for 32 weights: two for the nibbles, four lookups of the weights' two bytes, eight to place them. */
INLINE void decode_mxfp4(const uint8_t *codes, uint8_t scale, vec *pair) {
    uint8x16_t both = vld1q_u8(codes), low = vld1q_u8(mxfp4_bytes[scale][0]), high = vld1q_u8(mxfp4_bytes[scale][1]);
    uint8x16_t nibbles[2] = {vandq_u8(both, vdupq_n_u8(15)), vshrq_n_u8(both, 4)};
    UNROLL for (int odd = 0; odd < 2; odd++) {
        uint8x16x2_t bytes = {{vqtbl1q_u8(high, nibbles[odd]), vqtbl1q_u8(low, nibbles[odd])}};
        UNROLL for (int p = 0; p < PARTS; p++)
            pair[odd].part[p] = vreinterpretq_f32_u8(vqtbl2q_u8(bytes, to_top_of_lanes(p)));
    }
}

INLINE reg int8_scale(const uint8_t *scale) {
    uint16_t bits;
    memcpy(&bits, scale, 2);
    return vreinterpretq_f32_u32(vshll_n_u16(vdup_n_u16(bits), 16));
}

/* A code at the top of a lane is a fixed-point number with 24 fraction bits, which saves widening it twice. */
INLINE void decode_int8(const uint8_t *codes, reg scale, vec *w) {
    uint8x16_t bytes = vld1q_u8(codes);
    UNROLL for (int p = 0; p < PARTS; p++)
        w->part[p] = vcvtq_n_f32_s32(vreinterpretq_s32_u8(vqtbl1q_u8(bytes, to_top_of_lanes(p))), 24) * scale;
}

#include "operations.h"
