/* CRC32C (Castagnoli). These work on the bare remainder: the caller inverts it before and after. */

#define CRC_POLYNOMIAL 0x82f63b78u

static uint32_t crc_tables[8][256];
static uint32_t crc_byte_shifts[64]; /* x^(8 * 2^i) */
static int crc_in_hardware;

#if defined(WITH_X86)
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD(crc, word) __builtin_ia32_crc32di(crc, word)
typedef uint64_t crc_register;
static int has_crc(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_SSE4_2);
}
#elif defined(WITH_NEON) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define CRC_TARGET
#define CRC_WORD(crc, word) __crc32cd(crc, word)
typedef uint32_t crc_register;
static int has_crc(void) { return 1; }
#elif defined(WITH_NEON) && defined(__linux__)
#ifdef __clang__
#define CRC_TARGET __attribute__((target("crc")))
#define CRC_WORD(crc, word) __builtin_arm_crc32cd(crc, word)
#else
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD(crc, word) __builtin_aarch64_crc32cx(crc, word)
#endif
typedef uint32_t crc_register;
static int has_crc(void) { return getauxval(AT_HWCAP) >> 7 & 1; } /* HWCAP_CRC32 */
#else
static int has_crc(void) { return 0; }
#endif

ALWAYS_INLINE uint32_t crc_times_x(uint32_t a) { return a >> 1 ^ (CRC_POLYNOMIAL & (0u - (a & 1))); }

/* The product of two polynomials, modulo the CRC's. Bit 31 is the constant term. */
static uint32_t crc_product(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (int bit = 31; bit >= 0; bit--, b = crc_times_x(b)) product ^= b & (0u - (a >> bit & 1));
    return product;
}

static void fill_crc_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++)
        for (uint32_t table = 0, crc = byte; table < 8; table++) {
            for (int bit = 0; bit < 8; bit++) crc = crc_times_x(crc);
            crc_tables[table][byte] = crc;
        }
    crc_byte_shifts[0] = 1u << (31 - 8);
    for (int i = 1; i < 64; i++) crc_byte_shifts[i] = crc_product(crc_byte_shifts[i - 1], crc_byte_shifts[i - 1]);
    crc_in_hardware = has_crc();
}

static uint32_t crc_portable(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = read_word(data) ^ crc;
        crc = 0;
        UNROLL for (int i = 0; i < 8; i++) crc ^= crc_tables[7 - i][word >> 8 * i & 255];
    }
    for (; size; data++, size--) crc = crc >> 8 ^ crc_tables[0][(crc ^ *data) & 255];
    return crc;
}

#ifdef CRC_WORD
enum { CRC_STREAMS = 6, CRC_LEAST_STREAM = 1024 };

/* The instruction takes three cycles, but one or more can start in each. So run several parts of `length` bytes side
 * by side, and join them: a remainder followed by n bytes counts x^(8n) times. */
static CRC_TARGET uint32_t crc_streams(uint32_t crc, const uint8_t *data, size_t length) {
    crc_register parts[CRC_STREAMS] = {crc};
    for (const uint8_t *p = data; p < data + length; p += LINE) {
        UNROLL for (int s = 0; s < CRC_STREAMS; s++) prefetch_near(p + s * length, 1024);
        ROLLED for (int i = 0; i < LINE; i += 16)
            UNROLL for (int s = 0; s < CRC_STREAMS; s++) {
                parts[s] = CRC_WORD(parts[s], read_word(p + s * length + i));
                parts[s] = CRC_WORD(parts[s], read_word(p + s * length + i + 8));
            }
    }
    uint32_t shift = 1u << 31;
    for (int i = 0; length; i++, length >>= 1)
        if (length & 1) shift = crc_product(shift, crc_byte_shifts[i]);
    crc = (uint32_t)parts[0];
    UNROLL for (int s = 1; s < CRC_STREAMS; s++) crc = crc_product(crc, shift) ^ (uint32_t)parts[s];
    return crc;
}

static CRC_TARGET uint32_t crc_hardware(uint32_t crc, const uint8_t *data, size_t size) {
    size_t length = size / CRC_STREAMS / LINE * LINE, done = 0;
    if (length >= CRC_LEAST_STREAM) {
        crc = crc_streams(crc, data, length);
        done = CRC_STREAMS * length;
    }
    for (; done + 8 <= size; done += 8) crc = (uint32_t)CRC_WORD(crc, read_word(data + done));
    return done < size ? crc_portable(crc, data + done, size - done) : crc;
}
#endif

static uint32_t crc_fastest(uint32_t crc, const uint8_t *data, size_t size) {
#ifdef CRC_WORD
    if (crc_in_hardware) return crc_hardware(crc, data, size);
#endif
    return crc_portable(crc, data, size);
}
