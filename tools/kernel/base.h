/* Small helpers, and what the CPU can do. */

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#if defined(__aarch64__)
#define WITH_NEON
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif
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

/* In a switch: calls `function` with the case's value as a constant first argument. */
#define CASE(value, function, ...)                                                                                 \
    case value: function(value, __VA_ARGS__); break;

enum {
    LANES = 16,  /* chains in a sum */
    GROUP = 64,  /* columns that share a scale, and the multiple that rows are padded to */
    SLAB = 1024, /* columns summed before the chains are folded */
    LINE = 64,   /* bytes that one prefetch is sure to bring */
};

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

ALWAYS_INLINE uint16_t read_uint16(const uint8_t *p) {
    uint16_t value;
    memcpy(&value, p, 2);
    return value;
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

ALWAYS_INLINE float read_bf16(const uint8_t *p) { return from_bits((uint32_t)read_uint16(p) << 16); }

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

/* Into the L1 and the L2 cache. An address outside the weights does no harm. */
ALWAYS_INLINE void prefetch_near(const void *p, ptrdiff_t ahead) { __builtin_prefetch((const char *)p + ahead, 0, 3); }
ALWAYS_INLINE void prefetch_far(const void *p, ptrdiff_t ahead) { __builtin_prefetch((const char *)p + ahead, 0, 2); }

/* Hides where an x86 register's value came from, so that clang does not rebuild it from more instructions. */
#ifdef EMULATE_AVX512
#define OPAQUE(value) (void)0
#else
#define OPAQUE(value) __asm__("" : "+v"(value))
#endif

/* The same for a pointer that moves from row to row, or clang keeps one in memory for each row. */
ALWAYS_INLINE const uint8_t *moving(const uint8_t *p) {
    __asm__ volatile("" : "+r"(p));
    return p;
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

static int has_vnni(void) {
#ifdef EMULATE_AVX512
    return 1;
#else
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c >> 11 & 1);
#endif
}
#endif

#ifdef WITH_NEON
static int has_sdot(void) {
#if defined(__APPLE__) || defined(__ARM_FEATURE_DOTPROD)
    return 1;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) >> 20 & 1; /* HWCAP_ASIMDDP */
#else
    return 0;
#endif
}
#endif
