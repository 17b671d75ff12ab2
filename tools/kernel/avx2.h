/* AVX2 with FMA: 16 registers of 8 floats. scalar.h says what each definition means. */

#define ISA(name) name##_avx2
#ifdef EMULATE_AVX512
#define TARGET
#else
#define TARGET __attribute__((target("avx2,fma")))
#endif
#define WIDTH 8
#define DIRECT_TOKENS 4
#define DIRECT_ROWS(tokens) ((tokens) == 1 ? 3 : (tokens) == 2 ? 2 : 1)
#define PANEL_ROWS 3
#define OUTER_ROWS 4

typedef __m256 reg;
typedef struct {
    reg part[PARTS];
} vec;

INLINE reg splat(float x) { return _mm256_set1_ps(x); }
INLINE reg load(const float *p) { return _mm256_loadu_ps(p); }
INLINE void store(float *p, reg a) { _mm256_storeu_ps(p, a); }
INLINE reg fused(reg a, reg b, reg c) { return _mm256_fmadd_ps(a, b, c); }
INLINE reg bits_to_exponent(reg a) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23)); }

INLINE reg if_less(reg a, reg b, reg then, reg otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

INLINE void add_sums(const vec *v, float *to) {
    __m128 fours[4];
    UNROLL for (int i = 0; i < 4; i++) {
        reg eight = v[i].part[0] + v[i].part[1];
        fours[i] = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    }
    __m128 sums = _mm_hadd_ps(_mm_hadd_ps(fours[0], fours[1]), _mm_hadd_ps(fours[2], fours[3]));
    _mm_storeu_ps(to, _mm_loadu_ps(to) + sums);
}

INLINE void split_floats(const float *x, vec *pair) {
    UNROLL for (int p = 0; p < PARTS; p++) {
        reg a = load(x + 16 * p), b = load(x + 16 * p + 8);
        reg low = _mm256_permute2f128_ps(a, b, 0x20), high = _mm256_permute2f128_ps(a, b, 0x31);
        pair[0].part[p] = _mm256_shuffle_ps(low, high, 0x88);
        pair[1].part[p] = _mm256_shuffle_ps(low, high, 0xdd);
    }
}

INLINE reg upper_halves(__m256i both) { return _mm256_castsi256_ps(_mm256_and_si256(both, _mm256_set1_epi32(-65536))); }
INLINE reg lower_halves(__m256i both) { return _mm256_castsi256_ps(_mm256_slli_epi32(both, 16)); }
INLINE __m256i in_both_halves(const uint8_t *p) { return _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)p)); }

INLINE void decode_bf16(const uint8_t *codes, vec *pair) {
    UNROLL for (int p = 0; p < PARTS; p++) {
        __m256i both = _mm256_loadu_si256((const void *)(codes + 32 * p));
        pair[0].part[p] = lower_halves(both);
        pair[1].part[p] = upper_halves(both);
    }
}

/* Byte shuffles look up all 32 weights as bf16; a permute across the register's halves is slow on many CPUs. */
INLINE void decode_mxfp4(const uint8_t *codes, uint8_t scale, vec *pair) {
    __m256i spread = _mm256_setr_epi8(0, -1, 1, -1, 2, -1, 3, -1, 8, -1, 9, -1, 10, -1, 11, -1, /* the unpacks' order */
                                      4, -1, 5, -1, 6, -1, 7, -1, 12, -1, 13, -1, 14, -1, 15, -1);
    __m256i words = _mm256_shuffle_epi8(in_both_halves(codes), spread);
    __m256i nibbles = _mm256_and_si256(_mm256_or_si256(words, _mm256_slli_epi16(words, 4)), _mm256_set1_epi8(15));
    __m256i low = _mm256_shuffle_epi8(in_both_halves(mxfp4_bytes[scale][0]), nibbles);
    __m256i high = _mm256_shuffle_epi8(in_both_halves(mxfp4_bytes[scale][1]), nibbles);
    __m256i both[PARTS] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
    UNROLL for (int p = 0; p < PARTS; p++) {
        pair[0].part[p] = lower_halves(both[p]);
        pair[1].part[p] = upper_halves(both[p]);
    }
}

INLINE reg int8_scale(const uint8_t *scale) {
    int32_t bits;
    memcpy(&bits, scale - 2, 4);
    return upper_halves(_mm256_set1_epi32(bits));
}

INLINE void decode_int8(const uint8_t *codes, reg scale, vec *w) {
    UNROLL for (int p = 0; p < PARTS; p++) {
        __m128i bytes = _mm_set_epi64x(0, (int64_t)read_word(codes + 8 * p));
        w->part[p] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes)) * scale;
    }
}

#include "operations.h"
