/* Given to the compiler with -include, this runs the AVX-512 kernel on a CPU that has only AVX2 and FMA. */

#define EMULATE_AVX512
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* SIMDe 0.7 lacks these names, or has them wrong. */

typedef signed char emulated_bytes __attribute__((vector_size(16)));
typedef int emulated_ints __attribute__((vector_size(64)));

#undef _mm512_shuffle_f32x4
#undef _mm512_madd_epi16
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_ps
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cvtepi8_epi32(a) ((__m512i)__builtin_convertvector((emulated_bytes)(a), emulated_ints))
#define _mm512_cvtepi32_ps(a) __builtin_convertvector((emulated_ints)(a), __m512)
