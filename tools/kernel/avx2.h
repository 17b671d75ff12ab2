/* AVX2 with FMA: 16 registers of 8 floats. scalar.h says what each definition means. */

#define ISA(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define WIDTH 8
#define DIRECT_TOKENS 8
#define DIRECT_ROWS(format, tokens) ((tokens) == 1 && FORMAT[format].bits % 8 == 0 ? 3 : (tokens) <= 2 ? 2 : 1)
#define DIRECT_PARTS(tokens) ((tokens) <= 6 ? 2 : 1)
#define STREAM_TOKENS 2
#define TWICE_TOKENS 0
#define PANEL_ROWS 3
#define PANEL_TOKENS 64
#define OUTER_ROWS 4
#define UNSIGNED_DOTS 1
#define FAST_DOTS NULL

typedef __m256 reg;
typedef uint32_t words __attribute__((vector_size(32)));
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

/* Each lane's lower or upper bf16. */
INLINE reg widen_bf16(__m256i both, int upper) {
    return _mm256_castsi256_ps(upper ? _mm256_and_si256(both, _mm256_set1_epi32(-65536)) : _mm256_slli_epi32(both, 16));
}

INLINE __m256i in_both_halves(const uint8_t *p) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)p));
}

INLINE reg decode_bf16(const uint8_t *codes, int step, int part) {
    return widen_bf16(_mm256_loadu_si256((const void *)(codes + 32 * part)), step);
}

INLINE reg to_floats(words a) { return _mm256_cvtepi32_ps((__m256i)a); }

INLINE reg decode_int8(const uint8_t *codes, int part) {
    return to_floats((words)_mm256_cvtepi8_epi32(_mm_set_epi64x(0, (int64_t)read_word(codes + 8 * part))));
}

/* Byte shuffles look up all 32 weights as bf16, because a permute across the register's halves is slow on many of the
 * CPUs that stop at AVX2. Each half takes the 8 bytes that its lanes need, once for each nibble. */
INLINE reg decode_nibbles(const uint8_t *codes, int table, reg scale, int step, int part) {
    __m256i by_lane = _mm256_setr_epi8(0, 8, 4, 12, 1, 9, 5, 13, 0, 8, 4, 12, 1, 9, 5, 13,
                                       2, 10, 6, 14, 3, 11, 7, 15, 2, 10, 6, 14, 3, 11, 7, 15);
    __m256i bytes = _mm256_shuffle_epi8(in_both_halves(codes), by_lane);
    __m256i shifted = _mm256_srlv_epi32(bytes, _mm256_setr_epi32(0, 0, 4, 4, 0, 0, 4, 4));
    __m256i nibbles = _mm256_and_si256(shifted, _mm256_set1_epi8(15));
    __m256i low = _mm256_shuffle_epi8(in_both_halves(nibble_bytes[table][0]), nibbles);
    __m256i high = _mm256_shuffle_epi8(in_both_halves(nibble_bytes[table][1]), nibbles);
    return widen_bf16(part ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high), step) * scale;
}

INLINE reg splat_bf16(const uint8_t *scale) {
    __m256i both = _mm256_set1_epi32(read_int32(scale - 2));
    OPAQUE(both);
    return widen_bf16(both, 1);
}

INLINE words look_up(const int8_t *table, words indices) {
    return (words)_mm256_shuffle_epi8(in_both_halves((const uint8_t *)table), (__m256i)indices);
}

INLINE void unpack_group(const uint8_t *codes, const uint8_t *high_of, uint8_t *bf16) {
    words both = (words)_mm256_loadu_si256((const void *)(codes + GROUP));
    UNROLL for (int p = 0; p < PARTS; p++) {
        __m256i low = _mm256_loadu_si256((const void *)(codes + 32 * p));
        __m256i high = (__m256i)look_up((const int8_t *)high_of, both >> 4 * p & 0x0f0f0f0f);
        _mm256_storeu_si256((void *)(bf16 + 32 * p), _mm256_unpacklo_epi8(low, high));
        _mm256_storeu_si256((void *)(bf16 + 64 + 32 * p), _mm256_unpackhi_epi8(low, high));
    }
}

INLINE void copy_group(const uint8_t *from, uint8_t *bf16) {
    UNROLL for (int i = 0; i < BF16_GROUP; i += 32)
        _mm256_storeu_si256((void *)(bf16 + i), _mm256_loadu_si256((const void *)(from + i)));
}

/* Of two broadcasts and a blend, clang makes an insert into any register at all, which then waits for that register. */
INLINE words join_runs(const uint8_t *const *runs) {
    return (words)_mm256_loadu2_m128i((const void *)runs[1], (const void *)runs[0]);
}

INLINE void transpose_runs(const uint8_t *p, size_t stride, words *out) {
    __m256i a[4];
    UNROLL for (int i = 0; i < 4; i++, p += stride) {
        p = moving(p);
        a[i] = (__m256i)join_runs((const uint8_t *[]){p, p + 4 * stride});
    }
    __m256i low01 = _mm256_unpacklo_epi32(a[0], a[1]), high01 = _mm256_unpackhi_epi32(a[0], a[1]);
    __m256i low23 = _mm256_unpacklo_epi32(a[2], a[3]), high23 = _mm256_unpackhi_epi32(a[2], a[3]);
    out[0] = (words)_mm256_unpacklo_epi64(low01, low23), out[1] = (words)_mm256_unpackhi_epi64(low01, low23);
    out[2] = (words)_mm256_unpacklo_epi64(high01, high23), out[3] = (words)_mm256_unpackhi_epi64(high01, high23);
}

INLINE words pair_products(words u, words s) { return (words)_mm256_maddubs_epi16((__m256i)u, (__m256i)s); }
INLINE words add_halves(words a, words b) { return (words)_mm256_add_epi16((__m256i)a, (__m256i)b); }
INLINE words widen_halves(words a) { return (words)_mm256_madd_epi16((__m256i)a, _mm256_set1_epi16(1)); }

INLINE words sum_each_run(const words *a, int halves) {
    __m256i two[2];
    UNROLL for (int i = 0; i < 2; i++) {
        __m256i left = (__m256i)a[2 * i], right = (__m256i)a[2 * i + 1];
        __m256i low = _mm256_unpacklo_epi32(left, right), high = _mm256_unpackhi_epi32(left, right);
        two[i] = halves ? _mm256_add_epi16(low, high) : _mm256_add_epi32(low, high);
    }
    words low = (words)_mm256_unpacklo_epi64(two[0], two[1]), high = (words)_mm256_unpackhi_epi64(two[0], two[1]);
    return halves ? add_halves(low, high) : low + high;
}

INLINE void gather_runs(const words *a, words *out) {
    out[0] = (words)_mm256_permute2x128_si256((__m256i)a[0], (__m256i)a[1], 0x20);
    out[1] = (words)_mm256_permute2x128_si256((__m256i)a[0], (__m256i)a[1], 0x31);
}

INLINE words pick_bytes(words a, uint32_t pattern) {
    return (words)_mm256_shuffle_epi8((__m256i)a, (__m256i)((words){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + pattern));
}

/* The sum carries each byte's two bits to the tops of its nibbles, and leaves no nibble zero. */
INLINE words negate_where(words a, words flags, int high) {
    words signs = (flags & 0x88442211) + 0x11446677;
    OPAQUE(signs);
    return (words)_mm256_sign_epi8((__m256i)a, (__m256i)(high ? signs : signs << 4));
}

/* Of eight lanes, four[2 h + i] gets entry h of the lanes 2 i, 2 i + 1, 2 i + 4 and 2 i + 5. A shuffle of two such
 * registers then puts them in order. */
INLINE void blend_entries(const grid_entry *grid, const uint8_t *codes, int shift, uint64_t mask, __m256i *four) {
    UNROLL for (int pair = 0; pair < 4; pair++) {
        const grid_entry *entries[4];
        find_entries(grid, codes + 8 * pair, shift, mask, entries);
        UNROLL for (int k = 0; k < 4; k++) {
            int place = pair / 2 * 2 + k / 2; /* a load that starts so many entries early has this one there */
            __m256i entry = _mm256_loadu_si256((const void *)(entries[k] - place)), *to = four + k % 2 * 2 + pair % 2;
            switch (place) {
            case 0: *to = _mm256_castsi128_si256(_mm_loadl_epi64((const void *)entries[k])); break;
            case 1: *to = _mm256_blend_epi32(*to, entry, 0x0c); break;
            case 2: *to = _mm256_blend_epi32(*to, entry, 0x30); break;
            default: *to = _mm256_blend_epi32(*to, entry, 0xc0);
            }
            OPAQUE(*to); /* or clang loads halves and inserts them */
        }
    }
}

INLINE void look_up_entries(const grid_entry *grid, const uint8_t *codes, int shift, uint64_t mask, words *out) {
    __m256i four[4];
    blend_entries(grid, codes, shift, mask, four);
    UNROLL for (int i = 0; i < 4; i += 2) {
        out[i] = (words)_mm256_shuffle_ps((reg)four[i], (reg)four[i + 1], 0x88);
        out[i + 1] = (words)_mm256_shuffle_ps((reg)four[i], (reg)four[i + 1], 0xdd);
    }
}

#include "x86_dots.h"
#include "operations.h"
