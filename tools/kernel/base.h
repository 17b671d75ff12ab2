/* The weight formats, and what the CPU can do. */

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#if defined(__aarch64__)
#define WITH_NEON
#include <arm_neon.h>
#elif defined(__x86_64__)
#define WITH_X86
#include <cpuid.h>
#include <immintrin.h>
#endif

#define EXPORT __attribute__((visibility("default")))
#define ALIGNED __attribute__((aligned(64)))

#if defined(__SANITIZE_ADDRESS__) || !defined(__OPTIMIZE__)
#define PLAIN_LOOPS
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(undefined_behavior_sanitizer) || __has_feature(thread_sanitizer)
#define PLAIN_LOOPS
#endif
#endif

/* Loops over registers must vanish, or the registers become an array in memory. With a sanitizer's checks in every
 * copy, though, that would take minutes to compile. */
#if defined(PLAIN_LOOPS)
#define ALWAYS_INLINE static __attribute__((noinline, unused))
#define UNROLL
#define ROLLED
#elif defined(__clang__)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#else
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")
#endif

enum { BF16, INT8, MXFP4 };
enum {
    LANES = 16,  /* chains in a sum */
    GROUP = 64,  /* columns that share an int8 scale, and the multiple that rows are padded to */
    SLAB = 1024, /* columns summed before the chains are folded */
    LINE = 64,   /* bytes that one prefetch is sure to bring */
};

typedef struct {
    int format;
    size_t rows, columns;
    const uint8_t *data, *scales; /* scales: MXFP4 only */
} matrix;

typedef struct {
    const uint8_t *codes, *scales;
} stored_row;

ALWAYS_INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }
ALWAYS_INLINE size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
ALWAYS_INLINE size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

ALWAYS_INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

ALWAYS_INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

ALWAYS_INLINE int32_t read_int32(const uint8_t *p) {
    int32_t value;
    memcpy(&value, p, 4);
    return value;
}

ALWAYS_INLINE uint64_t read_word(const uint8_t *p) {
    uint64_t word;
    memcpy(&word, p, 8);
    return word;
}

ALWAYS_INLINE float read_bf16(const uint8_t *p) {
    uint16_t bits;
    memcpy(&bits, p, 2);
    return from_bits((uint32_t)bits << 16);
}

/* The instruction itself, so that the library needs no libm. */
ALWAYS_INLINE float square_root(float x) {
#if defined(WITH_NEON)
    return vget_lane_f32(vsqrt_f32(vdup_n_f32(x)), 0);
#elif defined(WITH_X86)
    return _mm_cvtss_f32(_mm_sqrt_ss(_mm_set_ss(x)));
#else
    return __builtin_sqrtf(x);
#endif
}

/* Into the L1 and the L2 cache. An address past the end of the weights does no harm. */
ALWAYS_INLINE void prefetch_near(const void *p, size_t ahead) { __builtin_prefetch((const char *)p + ahead, 0, 3); }
ALWAYS_INLINE void prefetch_far(const void *p, size_t ahead) { __builtin_prefetch((const char *)p + ahead, 0, 2); }

ALWAYS_INLINE size_t code_bytes(int format, size_t columns) {
    return format == BF16 ? columns * 2 : format == INT8 ? columns : columns / 2;
}

ALWAYS_INLINE size_t scale_bytes(int format, size_t columns) {
    return format == BF16 ? 0 : format == INT8 ? 2 * ceil_div(columns, GROUP) : columns / 32;
}

ALWAYS_INLINE size_t row_bytes(int format, size_t columns) {
    return format == INT8 ? round_up(columns, 2) + scale_bytes(INT8, columns) : code_bytes(format, columns);
}

/* Row `index`, from `column` on, which is a multiple of GROUP. */
ALWAYS_INLINE stored_row row_at(int format, const matrix *m, size_t index, size_t column) {
    const uint8_t *codes = m->data + index * row_bytes(format, m->columns);
    const uint8_t *scales = format == MXFP4  ? m->scales + index * scale_bytes(MXFP4, m->columns)
                            : format == INT8 ? codes + round_up(m->columns, 2)
                                             : codes;
    return (stored_row){codes + code_bytes(format, column), scales + scale_bytes(format, column)};
}

/* Which of 32 columns a chain takes in their first step (0) or their second (1). Each format's order is the one
 * that is cheapest to decode; the activations are rearranged to match. */
ALWAYS_INLINE int column_in(int format, int step, int chain) {
    if (format == BF16) return 2 * chain + step;
    return 16 * step + (format == INT8 ? chain : chain % 2 * 8 + chain % 8 / 2 * 2 + chain / 8);
}

/* The 16 weights that each scale byte allows. Only their upper two bytes are ever set, so byte shuffles can look
 * them up too: mxfp4_bytes[e][0] holds bits 16 to 23, and mxfp4_bytes[e][1] bits 24 to 31. */
static float mxfp4_values[256][16] ALIGNED;
static uint8_t mxfp4_bytes[256][2][16] ALIGNED;

static void fill_mxfp4_tables(void) {
    static const float magnitudes[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (uint32_t e = 0; e < 256; e++) {
        float scale = from_bits(e ? e << 23 : 1u << 22); /* 2^-127 is subnormal */
        for (uint32_t code = 0; code < 16; code++) {
            uint32_t bits = e == 255 ? 0x7fc00000 : to_bits(magnitudes[code % 8] * scale) | code / 8 << 31;
            mxfp4_values[e][code] = from_bits(bits);
            mxfp4_bytes[e][0][code] = (uint8_t)(bits >> 16);
            mxfp4_bytes[e][1][code] = (uint8_t)(bits >> 24);
        }
    }
}

#ifdef WITH_X86
/* Whether CPUID's leaves 1 (ecx) and 7 (ebx) have these bits, and the system saves these register files. */
static int x86_has(unsigned leaf1, unsigned leaf7, unsigned saved) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & leaf1) != leaf1 || !(c & bit_OSXSAVE)) return 0;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & leaf7) != leaf7) return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & saved) == saved;
}

static int has_avx2(void) { return x86_has(bit_AVX | bit_FMA, bit_AVX2, 0x06); }

static int has_avx512(void) {
#ifdef EMULATE_AVX512
    return 1;
#else
    return x86_has(bit_AVX | bit_FMA, bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512VL, 0xe6);
#endif
}
#endif
