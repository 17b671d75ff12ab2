/* Deltafin's CPU kernels: weights are multiplied as they are stored, by fp32 activations.
 *
 *     clang -O3 -mcpu=native -shared -DNO_MAIN -o tools/libmxfp4gemv.dylib tools/fused_gemv.c
 *
 * Without -DNO_MAIN this builds a self-test. docs/kernels.md describes the whole.
 *
 * A row of n weights, little-endian:
 *
 *     BF16   | w0 w1 ...  2n bytes |
 *     INT8   | q0 q1 ...  n bytes | a zero if n is odd | a bf16 scale s for each 64 codes |     w = q s
 *     MXFP4  | c1:c0 c3:c2 ...  n/2 bytes |   and, apart, a byte e for each 32 codes    w = value(c) 2^(e - 127)
 *
 * The other formats pad a row to whole groups of 64 columns:
 *
 *     INT6   | q0 ... q47 for each group | a bf16 scale s for each group |     w = q s
 *            The low two bits of q[j], q[16 + j] and q[32 + j] are also the top six bits of q[48 + j].
 *     INT4   | c1:c0 c3:c2 ...  32 bytes for each group | a bf16 scale s for each group |     w = INT4_VALUES[c] s
 *     PACKED | 64 low bytes and 64 nibbles for each group | a byte `top` for each group | a zero if that is odd |
 *            A bf16's high byte is its sign and 7 bits of its exponent. The nibble keeps the sign, and how far those
 *            bits lie below `top`. Nibbles i and 32 + i share a byte, and `packed_place` gives each column's i.
 *            A group whose weights lie too far apart has the top ESCAPED, and starts with a uint32: its number among
 *            the groups of plain bf16 that follow the last row.
 *
 * The 2-bit experts' rows are GGUF's: whole blocks of 256 columns, each with an fp16 scale d. Of every eight signs,
 * seven are stored, and the last makes the count of minuses even. `df_set_grids` supplies the grids of magnitudes g.
 *
 *     IQ2_XS  | d | a uint16 for each 8 columns | a nibble s for each 16 columns |     w = ±g d (s + 1/2) / 4
 *             Its low nine bits pick eight g, and the rest are the signs.
 *     IQ3_XXS | d | a byte for each 4 columns, which picks four g | a uint32 for each 32 |     w = ±g d (s + 1/2) / 2
 *             Its low 28 bits are the signs, and the rest are s.
 *
 * Each w is exact in fp32. Every output is summed in one order, whatever the instruction set, the threads or
 * the number of tokens:
 *
 *  1. The row is padded with zeros to a multiple of 64 columns, and cut into slabs of 1,024.
 *  2. A slab has 16 chains, each `sum = fma(w, x, sum)` from zero over its columns in rising order. Of every 32
 *     columns a chain takes two; `column_in` in kernel/formats.h says which. In a 2-bit format, chain i takes the
 *     columns 16 i to 16 i + 15 of each block at once, as `sum = fma(p, their scale, sum)`. There p is a chain of its
 *     own, `p = fma(±g, x, p)` from zero.
 *  3. Chain i is added to chain i + 8, then i to i + 4; the four that are left give (0 + 1) + (2 + 3).
 *  4. The slabs' sums are added to zero, from the first to the last.
 *
 * K3_APPROX has one result too, for the formats whose weights are integers times a scale. Each block of 32 activations
 * is rounded to integers up to 127, times a scale. A block's dot product d is then exact, and an output is one chain
 * `sum = fma(d, the weights' scale * the activations' scale, sum)` from zero over the blocks in rising order.
 * A 2-bit format rounds the activations alike, but keeps the four steps above, with such a dot product for p.
 */

/* Only the FMAs that are written out may happen, whatever flags the file is built with. */
#ifdef __FAST_MATH__
#error "-ffast-math reorders sums; build without it"
#elif defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif

#include "kernel/base.h"
#include "kernel/formats.h"
#include "kernel/pool.h"
#include "kernel/context.h"
#include "kernel/crc32c.h"
#include "kernel/rows.h"
#include "kernel/names.h"

/* Each of these defines its registers and decoders, then includes kernel/operations.h. */
#include "kernel/scalar.h"
#ifdef WITH_NEON
#include "kernel/neon.h"
#endif
#ifdef WITH_X86
#include "kernel/avx2.h"
#include "kernel/avx512.h"
#endif

/* Raise this, and VERSION in deltafin/kernels/build.py, when a signature or any result's bits change. If bits change,
 * raise ARITHMETIC in deltafin/kernels/cpu.py too. */
EXPORT int df_version(void) { return 6; }

static void fill_tables(void) {
    fill_format_tables();
    fill_crc_tables();
}

/* The operations for an instruction set, or NULL if this CPU or this build lacks it. */
EXPORT const kernel *df_kernel(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
#ifdef WITH_NEON
    if (!strcmp(name, "neon")) return &operations_neon;
#endif
#ifdef WITH_X86
    if (!strcmp(name, "avx512") && has_avx512()) return &operations_avx512;
    if (!strcmp(name, "avx2") && has_avx2()) return &operations_avx2;
#endif
    return strcmp(name, "scalar") ? NULL : &operations_scalar;
}

/* IQ2_XS's 512 entries of 8 magnitudes and IQ3_XXS's 256 of 4, none above LARGEST_ENTRY. Call this once, before the
 * first matmul in either format. */
EXPORT void df_set_grids(const uint8_t *iq2_grid, const uint8_t *iq3_grid) { fill_two_bit_tables(iq2_grid, iq3_grid); }

/* These three may be called from any thread. The scalar kernel's CRC is the portable one. */

EXPORT uint32_t df_crc32c(const kernel *k, uint32_t crc, const uint8_t *data, size_t size) {
    return ~(k == &operations_scalar ? crc_portable(~crc, data, size) : crc_fastest(~crc, data, size));
}

/* Returns the bytes written, or SIZE_MAX if a lossy format meets a weight that is not finite. For PACKED, `out` must
 * have room for every group to escape. */
EXPORT size_t df_encode(const kernel *k, int format, const uint8_t *bf16, size_t rows, size_t columns, uint8_t *out) {
    return k->encode(format, bf16, rows, columns, out);
}

/* `extra` is where MXFP4's scales start, or where a PACKED matrix ends. */
static matrix described(int format, const uint8_t *data, const uint8_t *extra, size_t rows, size_t columns) {
    if (format != PACKED) return (matrix){format, rows, columns, data, extra, 0};
    const uint8_t *escapes = data + rows * row_bytes(PACKED, columns);
    return (matrix){format, rows, columns, data, escapes, extra > escapes ? (size_t)(extra - escapes) : 0};
}

EXPORT void df_unpack(const kernel *k, const uint8_t *data, size_t size, size_t rows, size_t columns, uint8_t *bf16) {
    matrix m = described(PACKED, data, data + size, rows, columns);
    k->unpack(&m, bf16);
}

/* One thread at a time may use a context. Arrays are contiguous unless a stride, in floats, is given.
 * An operation that returns int gives nonzero if it could not get scratch memory. */

EXPORT context *df_open(const kernel *k, int threads) {
    context *c = calloc(1, sizeof *c);
    if (!c) return NULL;
    c->kernel = k;
    pool_start(&c->pool, threads);
    return c;
}

/* From now on, multiply by integer dot products. Returns whether the CPU has an instruction for them. */
EXPORT int df_approximate(context *c) {
    c->approx = 1;
    return c->fast_dots = c->kernel->has_fast_dots && c->kernel->has_fast_dots();
}

EXPORT int df_threads(const context *c) { return c->pool.threads; }

EXPORT void df_release_scratch(context *c) {
    release(&c->packed);
    release(&c->shared);
    release(&c->own);
}

EXPORT void df_close(context *c) {
    pool_stop(&c->pool);
    df_release_scratch(c);
    free(c);
}

EXPORT int df_matmul(context *c, int format, const uint8_t *data, const uint8_t *extra, size_t rows, size_t columns,
                     const float *x, size_t x_stride, size_t tokens, float *out, size_t out_stride) {
    matrix m = described(format, data, extra, rows, columns);
    matmul *multiply = c->approx && FORMAT[format].largest ? c->kernel->multiply_integers : c->kernel->multiply;
    if (is_two_bit(format)) multiply = c->kernel->multiply_two_bit;
    return multiply(c, &m, x, x_stride, tokens, out, out_stride);
}

EXPORT void df_situ(context *c, const float *gate, const float *up, size_t n, float beta, float linear_beta,
                    float *out) {
    rows_job job = {.a = gate, .b = up, .out = out, .n = n, .p = beta, .q = linear_beta};
    pool_run(&c->pool, c->kernel->situ, &job, ceil_div(n, RUN), ANY, n * 4 * EXP_COST);
}

/* down(situ(gate x, up x)). Each matrix comes as df_matmul takes it. */
EXPORT int df_expert(context *c, int gate_format, const uint8_t *gate, const uint8_t *gate_extra, int up_format,
                     const uint8_t *up, const uint8_t *up_extra, int down_format, const uint8_t *down,
                     const uint8_t *down_extra, size_t width, size_t latent, const float *x, size_t x_stride,
                     size_t tokens, float beta, float linear_beta, float *out) {
    for (size_t first = 0, n; first < tokens; first += n) {
        n = next_token_block(tokens - first, TOKEN_BLOCK);
        float *g = reserve(&c->shared, 2 * n * width);
        if (!g) return 1;
        float *u = g + n * width, *to = out + first * latent;
        const float *from = x + first * x_stride;
        if (df_matmul(c, gate_format, gate, gate_extra, width, latent, from, x_stride, n, g, width)) return 1;
        if (df_matmul(c, up_format, up, up_extra, width, latent, from, x_stride, n, u, width)) return 1;
        df_situ(c, g, u, n * width, beta, linear_beta, g);
        if (df_matmul(c, down_format, down, down_extra, latent, width, g, width, n, to, latent)) return 1;
    }
    return 0;
}

EXPORT void df_sigmoid(context *c, const float *x, size_t n, float *out) {
    rows_job job = {.a = x, .out = out, .n = n};
    pool_run(&c->pool, c->kernel->sigmoid, &job, ceil_div(n, RUN), ANY, n * EXP_COST);
}

EXPORT void df_row_sum(context *c, const float *x, size_t rows, size_t n, float *out) {
    rows_job job = {.a = x, .out = out, .n = n};
    pool_run(&c->pool, c->kernel->row_sum, &job, rows, ANY, rows * n * 2);
}

EXPORT void df_softmax(context *c, const float *x, size_t rows, size_t n, float *out) {
    rows_job job = {.a = x, .out = out, .n = n};
    pool_run(&c->pool, c->kernel->softmax, &job, rows, ANY, rows * (n + LANES) * EXP_COST);
}

EXPORT void df_rms_norm(context *c, const float *x, const float *weight, size_t rows, size_t n, float eps, float *out) {
    rows_job job = {.a = x, .b = weight, .out = out, .n = n, .p = eps};
    pool_run(&c->pool, c->kernel->rms_norm, &job, rows, ANY, rows * n * 6);
}

/* weights [tokens, terms], vectors [tokens, terms, n] */
EXPORT void df_weighted_sum(context *c, const float *weights, const float *vectors, size_t tokens, size_t terms,
                            size_t n, float *out) {
    rows_job job = {.a = weights, .b = vectors, .out = out, .n = n, .terms = terms};
    pool_run(&c->pool, c->kernel->weighted_sum, &job, tokens, ANY, tokens * terms * n * 3);
}

/* x [width - 1 + tokens, channels], weight [channels, width] */
EXPORT int df_conv(context *c, const float *x, const float *weight, size_t tokens, size_t channels, size_t width,
                   float *out) {
    conv_job job = {x, weight, out, tokens, channels, width, reserve_each(c, width * RUN)};
    if (!job.own.memory) return 1;
    pool_run(&c->pool, c->kernel->conv, &job, ceil_div(channels, RUN), ANY, (tokens + 2) * channels * EXP_COST);
    return 0;
}

EXPORT int df_kda(context *c, const float *q, const float *k, const float *v, const float *g, const float *beta,
                  const float *a_log, const float *dt_bias, float lower_bound, const float *state, float *new_state,
                  size_t tokens, size_t heads, size_t dim, float *out) {
    size_t padded = round_up(dim, LANES);
    kda_job job = {q, k, v, g, beta, a_log, dt_bias, state, new_state, out, tokens, heads, dim, lower_bound,
                   reserve_each(c, (KDA_TOKENS * KDA_VECTORS + padded) * padded)};
    if (!job.own.memory) return 1;
    pool_run(&c->pool, c->kernel->kda, &job, heads, ANY, tokens * heads * dim * dim * 8);
    return 0;
}

/* q [tokens, heads, nope + rope], latents [positions, rank + rope], out [tokens, heads, value] */
EXPORT int df_latent_attention(context *c, const float *q, int format, const uint8_t *kv_b, const uint8_t *extra,
                               const float *latents, size_t tokens, size_t positions, size_t heads, size_t nope,
                               size_t rope, size_t value, size_t rank, float scale, float *out) {
    attention_job job = {.kv_b = described(format, kv_b, extra, heads * (nope + value), rank),
                         .q = q, .latents = latents, .out = out, .tokens = tokens, .past = positions - tokens,
                         .heads = heads, .nope = nope, .rope = rope, .value = value, .rank = rank, .scale = scale};
    return c->kernel->attend(c, job);
}

/* q [tokens, heads, dim], weights [tokens, heads], keys [positions, dim], out [tokens, positions] */
EXPORT int df_index_scores(context *c, const float *q, const float *weights, const float *keys, size_t keys_stride,
                           size_t tokens, size_t positions, size_t heads, size_t dim, float *out) {
    index_job job = {.q = q, .weights = weights, .keys = keys, .out = out, .tokens = tokens, .positions = positions,
                     .heads = heads, .dim = dim, .stride = keys_stride};
    return c->kernel->index(c, job);
}

/* By the error function, or else by its approximation through tanh. */
EXPORT void df_gelu(context *c, const float *x, size_t n, int by_erf, float *out) {
    rows_job job = {.a = x, .out = out, .n = n};
    pool_run(&c->pool, by_erf ? c->kernel->gelu_erf : c->kernel->gelu_tanh, &job, ceil_div(n, RUN), ANY, n * EXP_COST);
}

/* One head, with no mask: q and out [queries, dim], k and v [positions, dim]. There is at least one position. */
EXPORT int df_full_attention(context *c, const float *q, const float *k, size_t k_stride, const float *v,
                             size_t v_stride, size_t queries, size_t positions, size_t dim, float scale, float *out) {
    full_attention_job job = {.q = q, .k = k, .v = v, .out = out, .queries = queries, .positions = positions,
                              .dim = dim, .k_stride = k_stride, .v_stride = v_stride, .scale = scale};
    return c->kernel->attend_fully(c, job);
}

/* The benchmark's ceilings. */

/* Reads the whole pages of `data` as `streams` (1, 2, 4 or 8) distant runs on each thread. Returns the bytes read. */
EXPORT size_t df_read_memory(context *c, const uint8_t *data, size_t size, int streams, size_t prefetch_bytes) {
    ceiling_job job = {.data = data, .streams = streams, .ahead = prefetch_bytes};
    pool_run(&c->pool, c->kernel->read_memory, &job, size / READ_PAGE, ANY, size);
    return size / READ_PAGE * READ_PAGE;
}

/* Runs independent FMAs in registers, and returns how many floating-point operations that was. */
EXPORT double df_burn_fma(context *c, size_t rounds) {
    ceiling_job job = {0};
    pool_run(&c->pool, c->kernel->burn_fma, &job, rounds, ANY, SIZE_MAX);
    return (double)rounds * BURN_STEPS * c->kernel->burn_lanes * 2;
}

#ifndef NO_MAIN
#include "kernel/selftest.h"
#endif
