/* AVX-512: 32 registers of 16 floats. scalar.h says what each definition means. */

#define ISA(name) name##_avx512
#ifdef EMULATE_AVX512 /* tests, on a CPU that lacks it, supply the intrinsics */
#define TARGET
#else
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx2,fma")))
#endif
#define WIDTH 16
#define DIRECT_TOKENS 8
#define DIRECT_ROWS(format, tokens) ((tokens) <= 6 ? 4 : 3)
#define PANEL_ROWS 6
#define OUTER_ROWS 8

typedef __m512 reg;
typedef struct {
    reg part[PARTS];
} vec;

INLINE reg splat(float x) { return _mm512_set1_ps(x); }
INLINE reg load(const float *p) { return _mm512_loadu_ps(p); }
INLINE void store(float *p, reg a) { _mm512_storeu_ps(p, a); }
INLINE reg fused(reg a, reg b, reg c) { return _mm512_fmadd_ps(a, b, c); }
INLINE reg bits_to_exponent(reg a) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23)); }

INLINE reg if_less(reg a, reg b, reg then, reg otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

INLINE void add_sums(const vec *v, float *to) {
    reg a = v[0].part[0], b = v[1].part[0], c = v[2].part[0], d = v[3].part[0];
    reg ab = _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xee);
    reg cd = _mm512_shuffle_f32x4(c, d, 0x44) + _mm512_shuffle_f32x4(c, d, 0xee);
    reg fours = _mm512_shuffle_f32x4(ab, cd, 0x88) + _mm512_shuffle_f32x4(ab, cd, 0xdd);
    reg by_lane = _mm512_permutexvar_ps(_mm512_set_epi32(15, 11, 7, 3, 13, 9, 5, 1, 14, 10, 6, 2, 12, 8, 4, 0), fours);
    reg twos = by_lane + _mm512_shuffle_f32x4(by_lane, by_lane, 0xee);
    _mm_storeu_ps(to, _mm_loadu_ps(to) + (_mm512_castps512_ps128(twos) + _mm512_extractf32x4_ps(twos, 1)));
}

INLINE reg decode_bf16(const uint8_t *codes, int step, int part) {
    (void)part;
    __m512i both = _mm512_loadu_si512(codes);
    return _mm512_castsi512_ps(step ? _mm512_and_si512(both, _mm512_set1_epi32(-65536)) : _mm512_slli_epi32(both, 16));
}

INLINE reg decode_int8(const uint8_t *codes, const uint8_t *scale, int step, int part) {
    (void)part;
    __m128i bytes = _mm_loadu_si128((const void *)(codes + 16 * step));
    __m512i factor = _mm512_and_si512(_mm512_set1_epi32(read_int32(scale - 2)), _mm512_set1_epi32(-65536));
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes)) * _mm512_castsi512_ps(factor);
}

/* Each pair of lanes gets all 8 bytes and shifts them by its own amount; the permute looks only at a lane's low four
 * bits. Widening the bytes instead would compete with the permutes for the shuffle units. */
INLINE reg decode_mxfp4(const uint8_t *codes, uint8_t scale, int step, int part) {
    (void)part;
    __m512i words = _mm512_set1_epi64((int64_t)read_word(codes + 8 * step));
    __m512i shifts = _mm512_set_epi32(28, 28, 20, 20, 12, 12, 4, 4, 24, 24, 16, 16, 8, 8, 0, 0);
    return _mm512_permutexvar_ps(_mm512_srlv_epi32(words, shifts), load(mxfp4_values[scale]));
}

#include "operations.h"
