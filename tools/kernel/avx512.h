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
#define DIRECT_PARTS(tokens) PARTS
#define STREAM_TOKENS 8
#define TWICE_TOKENS 16
#define PANEL_ROWS 6
#define PANEL_TOKENS 96
#define OUTER_ROWS 8
#define UNSIGNED_DOTS 1
#define FAST_DOTS has_vnni

typedef __m512 reg;
typedef uint32_t words __attribute__((vector_size(64)));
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

INLINE reg to_floats(words a) { return _mm512_cvtepi32_ps((__m512i)a); }

INLINE reg decode_int8(const uint8_t *codes, int part) {
    (void)part;
    return to_floats((words)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)codes)));
}

/* Each pair of lanes gets all 8 bytes and shifts them by its own amount; the permute looks only at a lane's low four
 * bits. Widening the bytes instead would compete with the permutes for the shuffle units. */
INLINE reg decode_nibbles(const uint8_t *codes, int table, reg scale, int step, int part) {
    (void)part;
    __m512i bytes = _mm512_set1_epi64((int64_t)read_word(codes + 8 * step));
    __m512i shifts = _mm512_set_epi32(28, 28, 20, 20, 12, 12, 4, 4, 24, 24, 16, 16, 8, 8, 0, 0);
    return _mm512_permutexvar_ps(_mm512_srlv_epi32(bytes, shifts), load(nibble_values[table]) * scale);
}

INLINE reg splat_bf16(const uint8_t *scale) {
    words both = (words)_mm512_set1_epi32(read_int32(scale - 2));
    OPAQUE(both);
    return (reg)(both & 0xffff0000);
}

INLINE words look_up(const int8_t *table, words indices) {
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

INLINE void unpack_group(const uint8_t *codes, const uint8_t *high_of, uint8_t *bf16) {
    words twice = (words)_mm512_broadcast_i64x4(_mm256_loadu_si256((const void *)(codes + GROUP)));
    words nibbles = twice >> (words){0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4} & 0x0f0f0f0f;
    __m512i low = _mm512_loadu_si512(codes), high = (__m512i)look_up((const int8_t *)high_of, nibbles);
    _mm512_storeu_si512(bf16, _mm512_unpacklo_epi8(low, high));
    _mm512_storeu_si512(bf16 + 64, _mm512_unpackhi_epi8(low, high));
}

INLINE void copy_group(const uint8_t *from, uint8_t *bf16) {
    UNROLL for (int i = 0; i < BF16_GROUP; i += 64) _mm512_storeu_si512(bf16 + i, _mm512_loadu_si512(from + i));
}

/* A register from its runs of 16 bytes. */
INLINE words join_runs(const uint8_t *const *runs) {
    __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)runs[0]));
    UNROLL for (int i = 1; i < 4; i++)
        all = _mm512_mask_broadcast_i32x4(all, (uint16_t)(15 << 4 * i), _mm_loadu_si128((const void *)runs[i]));
    return (words)all;
}

INLINE void transpose_runs(const uint8_t *p, size_t stride, words *out) {
    __m512i a[4];
    UNROLL for (int i = 0; i < 4; i++, p += stride) {
        p = moving(p);
        a[i] = (__m512i)join_runs((const uint8_t *[]){p, p + 4 * stride, p + 8 * stride, p + 12 * stride});
    }
    __m512i low01 = _mm512_unpacklo_epi32(a[0], a[1]), high01 = _mm512_unpackhi_epi32(a[0], a[1]);
    __m512i low23 = _mm512_unpacklo_epi32(a[2], a[3]), high23 = _mm512_unpackhi_epi32(a[2], a[3]);
    out[0] = (words)_mm512_unpacklo_epi64(low01, low23), out[1] = (words)_mm512_unpackhi_epi64(low01, low23);
    out[2] = (words)_mm512_unpacklo_epi64(high01, high23), out[3] = (words)_mm512_unpackhi_epi64(high01, high23);
}

INLINE words pair_products(words u, words s) { return (words)_mm512_maddubs_epi16((__m512i)u, (__m512i)s); }
INLINE words add_halves(words a, words b) { return (words)_mm512_add_epi16((__m512i)a, (__m512i)b); }
INLINE words widen_halves(words a) { return (words)_mm512_madd_epi16((__m512i)a, _mm512_set1_epi16(1)); }

/* Written out, so that it can stand in a function that is also compiled for CPUs without VNNI. */
INLINE words dot_of_lanes(words sum, words u, words s) {
#ifdef EMULATE_AVX512
    sum = (words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)u, (__m512i)s);
#else
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s));
#endif
    return sum;
}

/* Word i of each run is the sum of that run of a[i], as words or as their two halves. */
INLINE words sum_each_run(const words *a, int halves) {
    __m512i two[2];
    UNROLL for (int i = 0; i < 2; i++) {
        __m512i left = (__m512i)a[2 * i], right = (__m512i)a[2 * i + 1];
        __m512i low = _mm512_unpacklo_epi32(left, right), high = _mm512_unpackhi_epi32(left, right);
        two[i] = halves ? _mm512_add_epi16(low, high) : _mm512_add_epi32(low, high);
    }
    words low = (words)_mm512_unpacklo_epi64(two[0], two[1]), high = (words)_mm512_unpackhi_epi64(two[0], two[1]);
    return halves ? add_halves(low, high) : low + high;
}

/* Run i of out[j] is run j of a[i]. */
INLINE void gather_runs(const words *a, words *out) {
    reg low[2], high[2];
    UNROLL for (int i = 0; i < 2; i++) {
        low[i] = _mm512_shuffle_f32x4((reg)a[2 * i], (reg)a[2 * i + 1], 0x44);
        high[i] = _mm512_shuffle_f32x4((reg)a[2 * i], (reg)a[2 * i + 1], 0xee);
    }
    out[0] = (words)_mm512_shuffle_f32x4(low[0], low[1], 0x88);
    out[1] = (words)_mm512_shuffle_f32x4(low[0], low[1], 0xdd);
    out[2] = (words)_mm512_shuffle_f32x4(high[0], high[1], 0x88);
    out[3] = (words)_mm512_shuffle_f32x4(high[0], high[1], 0xdd);
}

INLINE words pick_bytes(words a, uint32_t pattern) {
    words lanes = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    return (words)_mm512_shuffle_epi8((__m512i)a, (__m512i)(lanes * 0x01010101 + pattern));
}

INLINE words negate_where(words a, words flags, int high) {
    uint64_t negative = _mm512_test_epi8_mask((__m512i)flags, (__m512i)((words){0} + (0x08040201u << 4 * high)));
    return (words)_mm512_mask_sub_epi8((__m512i)a, negative, _mm512_setzero_si512(), (__m512i)a);
}

/* By AVX2's blends. A gather is slow on AMD's CPUs and Intel's patched ones, and broadcasts need every mask. */
INLINE void look_up_entries(const grid_entry *grid, const uint8_t *codes, int shift, uint64_t mask, words *out) {
    __m256i low[4], high[4];
    blend_entries(grid, codes, shift, mask, low), blend_entries(grid, codes + 32, shift, mask, high);
    reg both[4];
    UNROLL for (int i = 0; i < 4; i++) both[i] = (reg)_mm512_inserti64x4(_mm512_castsi256_si512(low[i]), high[i], 1);
    UNROLL for (int i = 0; i < 4; i += 2) {
        out[i] = (words)_mm512_shuffle_ps(both[i], both[i + 1], 0x88);
        out[i + 1] = (words)_mm512_shuffle_ps(both[i], both[i + 1], 0xdd);
    }
}

#include "x86_dots.h"
#include "operations.h"
