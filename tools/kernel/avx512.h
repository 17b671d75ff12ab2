/* AVX-512: 32 registers of 16 floats. scalar.h says what each definition means. */

#define ISA(name) name##_avx512
#ifdef EMULATE_AVX512
#define TARGET
#else
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx2,fma")))
#endif
#define WIDTH 16
#define DIRECT_TOKENS 8
#define DIRECT_ROWS(tokens) ((tokens) <= 5 ? 4 : 3)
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

INLINE void split_floats(const float *x, vec *pair) {
    __m512i even = _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    pair[0].part[0] = _mm512_permutex2var_ps(load(x), even, load(x + 16));
    pair[1].part[0] = _mm512_permutex2var_ps(load(x), _mm512_add_epi32(even, _mm512_set1_epi32(1)), load(x + 16));
}

INLINE void decode_bf16(const uint8_t *codes, vec *pair) {
    __m512i both = _mm512_loadu_si512(codes);
    pair[0].part[0] = _mm512_castsi512_ps(_mm512_slli_epi32(both, 16));
    pair[1].part[0] = _mm512_castsi512_ps(_mm512_and_si512(both, _mm512_set1_epi32(-65536)));
}

INLINE __m512i widen_signed(const uint8_t *codes) {
    __m128i bytes = _mm_loadu_si128((const void *)codes);
#ifdef EMULATE_AVX512 /* SIMDe 0.7 has no _mm512_cvtepi8_epi32 */
    __m512i low = _mm512_castsi256_si512(_mm256_cvtepi8_epi32(bytes));
    return _mm512_inserti64x4(low, _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)), 1);
#else
    return _mm512_cvtepi8_epi32(bytes);
#endif
}

INLINE void decode_mxfp4(const uint8_t *codes, uint8_t scale, vec *pair) {
    __m512i both = widen_signed(codes); /* a permute looks at the low four bits alone */
    reg values = load(mxfp4_values[scale]);
    pair[0].part[0] = _mm512_permutexvar_ps(both, values);
    pair[1].part[0] = _mm512_permutexvar_ps(_mm512_srli_epi32(both, 4), values);
}

INLINE reg int8_scale(const uint8_t *scale) {
    int32_t bits;
    memcpy(&bits, scale - 2, 4);
    return _mm512_castsi512_ps(_mm512_and_si512(_mm512_set1_epi32(bits), _mm512_set1_epi32(-65536)));
}

INLINE void decode_int8(const uint8_t *codes, reg scale, vec *w) {
    w->part[0] = __builtin_convertvector((int32_t __attribute__((vector_size(64))))widen_signed(codes), reg) * scale;
}

#include "operations.h"
