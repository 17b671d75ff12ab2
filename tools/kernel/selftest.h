/* The self-test. It runs every operation on awkward shapes with each instruction set that this CPU has, and prints a
 * digest of all the results' bits, which is the same on every machine. Buffers have their exact sizes, so that a
 * sanitizer sees any stray access. */

#include <stdio.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef struct {
    context *c;
    uint64_t random;
    uint32_t digest;
    int failures, n_owned;
    void *owned[16];
} trial;

static void expect(trial *t, int holds, const char *what) {
    if (!holds) fprintf(stderr, "FAILED: %s\n", what);
    t->failures += !holds;
}

static uint32_t next_random(trial *t) {
    t->random = t->random * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(t->random >> 32);
}

static float uniform(trial *t) { return (int32_t)next_random(t) * 0x1p-31f; }

/* Memory that lasts until the next `record`. */
static void *borrow(trial *t, size_t size) {
    void *memory = malloc(size ? size : 1);
    if (!memory) abort();
    return t->owned[t->n_owned++] = memory;
}

static float *random_floats(trial *t, size_t n, float scale) {
    float *x = borrow(t, n * sizeof(float));
    for (size_t i = 0; i < n; i++) x[i] = uniform(t) * scale;
    return x;
}

static void add_to_digest(trial *t, const void *data, size_t size) { t->digest = crc_portable(t->digest, data, size); }

static void record(trial *t, const void *result, size_t size) {
    add_to_digest(t, result, size);
    while (t->n_owned) free(t->owned[--t->n_owned]);
}

static void write_bf16(uint8_t *to, float value) { memcpy(to, &(uint16_t){(uint16_t)(to_bits(value) >> 16)}, 2); }

/* At the least alignment that the format allows. */
static matrix random_matrix(trial *t, int format, size_t rows, size_t columns) {
    size_t size = rows * row_bytes(format, columns), offset = format == MXFP4 ? 1 : 2;
    size_t n_scales = format == MXFP4 ? rows * columns / 32 : 0;
    uint8_t *data = (uint8_t *)borrow(t, offset + size) + offset, *scales = borrow(t, n_scales);
    for (size_t i = 0; i < size; i++) data[i] = (uint8_t)next_random(t);
    for (size_t i = 0; i < n_scales; i++) scales[i] = (uint8_t)(118 + next_random(t) % 6);
    for (size_t i = 0; format == BF16 && i < size; i += 2) write_bf16(data + i, uniform(t) / 8);
    for (size_t end = 0; format == INT8 && (end += row_bytes(INT8, columns)) <= size;)
        for (size_t i = end - scale_bytes(INT8, columns); i < end; i += 2)
            write_bf16(data + i, (2 + uniform(t)) / 2048);
    return (matrix){format, rows, columns, data, scales};
}

/* Straight from the formats' definitions. */
static double weight_at(const matrix *m, size_t row, size_t j) {
    static const double magnitudes[8] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    stored_row from = row_at(m->format, m, row, 0);
    if (m->format == BF16) return read_bf16(from.codes + 2 * j);
    if (m->format == INT8) return (double)(int8_t)from.codes[j] * read_bf16(from.scales + j / GROUP * 2);
    int code = from.codes[j / 2] >> j % 2 * 4 & 15;
    return (code & 8 ? -1 : 1) * magnitudes[code & 7] * from_bits((uint32_t)from.scales[j / 32] << 23);
}

static void try_matmul(trial *t, int format, size_t tokens, size_t rows, size_t columns) {
    matrix m = random_matrix(t, format, rows, format == MXFP4 ? round_up(columns, 32) : columns);
    float *x = random_floats(t, tokens * m.columns, 1), *out = random_floats(t, tokens * rows, 1);
    df_matmul(t->c, format, m.data, m.scales, rows, m.columns, x, m.columns, tokens, out, rows);
    double error = 0, size = 0;
    for (size_t i = 0; i < tokens * rows; i++) {
        double sum = 0;
        for (size_t j = 0; j < m.columns; j++) {
            double term = weight_at(&m, i % rows, j) * x[i / rows * m.columns + j];
            sum += term;
            size += term * term;
        }
        error += (out[i] - sum) * (out[i] - sum);
    }
    expect(t, error <= 1e-12 * size, "matmul is within 1e-6 of fp64");
    record(t, out, tokens * rows * sizeof(float));
}

/* Every code in both nibbles, at scales 0 to 252, picked out by one-hot activations. */
static void try_every_code(trial *t, size_t tokens) {
    enum { ROWS = 253 };
    uint8_t *codes = borrow(t, ROWS * 32), *scales = borrow(t, ROWS * 2);
    float *x = random_floats(t, 64 * 64, 0), *out = random_floats(t, 64 * ROWS, 0);
    for (int i = 0; i < ROWS * 32; i++) codes[i] = (uint8_t)(i % 16 | (15 - i % 16) << 4);
    for (int i = 0; i < ROWS * 2; i++) scales[i] = (uint8_t)(i / 2);
    for (int j = 0; j < 64; j++) x[j * 64 + j] = 1;
    for (size_t j = 0; j < 64; j += tokens)
        df_matmul(t->c, MXFP4, codes, scales, ROWS, 64, x + j * 64, 64, tokens, out + j * ROWS, ROWS);
    matrix m = {MXFP4, ROWS, 64, codes, scales};
    int exact = 1;
    for (size_t i = 0; i < 64 * ROWS; i++) /* scale 0 is half of scale 1 */
        exact &= out[i] == (i % ROWS ? weight_at(&m, i % ROWS, i / ROWS) : weight_at(&m, 1, i / ROWS) / 2);
    expect(t, exact, "every MXFP4 code decodes exactly");
    record(t, out, 64 * ROWS * sizeof(float));
}

static void try_expert(trial *t, size_t tokens, size_t width, size_t latent) {
    matrix gate = random_matrix(t, MXFP4, width, latent), up = random_matrix(t, MXFP4, width, latent);
    matrix down = random_matrix(t, MXFP4, latent, width);
    float *x = random_floats(t, tokens * latent, 4), *out = random_floats(t, tokens * latent, 0);
    df_expert(t->c, gate.data, gate.scales, up.data, up.scales, down.data, down.scales, width, latent, x, latent,
              tokens, 4, 25, out);
    record(t, out, tokens * latent * sizeof(float));
}

static void try_rowwise(trial *t, size_t rows, size_t n) {
    size_t size = rows * n * sizeof(float), width = least(rows, 4), tokens = rows - width + 1;
    float *a = random_floats(t, rows * n, 120), *b = random_floats(t, rows * n, 3), *weight = random_floats(t, n, 1);
    float *factors = random_floats(t, rows, 1), *taps = random_floats(t, n * width, 1), *out = borrow(t, size);
    df_situ(t->c, b, a, rows * n, 4, 25, out);
    add_to_digest(t, out, size);
    df_sigmoid(t->c, a, rows * n, out);
    add_to_digest(t, out, size);
    df_softmax(t->c, a, rows, n, out);
    add_to_digest(t, out, size);
    df_rms_norm(t->c, a, weight, rows, n, 1e-5f, out);
    add_to_digest(t, out, size);
    df_row_sum(t->c, a, rows, n, out + rows * n - rows);
    add_to_digest(t, out, size);
    df_weighted_sum(t->c, factors, a, 1, rows, n, out + rows * n - n);
    add_to_digest(t, out, size);
    df_conv(t->c, b, taps, tokens, n, width, out + (rows - tokens) * n);
    record(t, out, size);
}

static void try_kda(trial *t, size_t tokens, size_t heads, size_t dim) {
    size_t n = tokens * heads * dim, state_floats = heads * dim * dim;
    float *q = random_floats(t, n, 1), *k = random_floats(t, n, 1), *v = random_floats(t, n, 1);
    float *g = random_floats(t, n, 4), *beta = random_floats(t, tokens * heads, 2), *a_log = random_floats(t, heads, 1);
    float *dt_bias = random_floats(t, heads * dim, 1), *state = random_floats(t, state_floats, 1);
    float *new_state = random_floats(t, state_floats, 0), *out = random_floats(t, n, 0);
    df_kda(t->c, q, k, v, g, beta, a_log, dt_bias, -5, state, new_state, tokens, heads, dim, out);
    add_to_digest(t, new_state, state_floats * sizeof(float));
    record(t, out, n * sizeof(float));
}

static void try_attention(trial *t, int format, size_t tokens, size_t positions, size_t heads, size_t rank) {
    size_t nope = 11, rope = 5, value = 7;
    matrix kv_b = random_matrix(t, format, heads * (nope + value), rank);
    float *q = random_floats(t, tokens * heads * (nope + rope), 8);
    float *latents = random_floats(t, positions * (rank + rope), 1);
    float *out = random_floats(t, tokens * heads * value, 0);
    df_latent_attention(t->c, q, format, kv_b.data, latents, tokens, positions, heads, nope, rope, value, rank,
                        0.25f, out);
    record(t, out, tokens * heads * value * sizeof(float));
}

static void try_index(trial *t, size_t tokens, size_t positions, size_t heads, size_t dim) {
    float *q = random_floats(t, tokens * heads * dim, 2), *weights = random_floats(t, tokens * heads, 1);
    float *keys = random_floats(t, positions * (dim + 3), 1), *out = random_floats(t, tokens * positions, 0);
    df_index_scores(t->c, q, weights, keys + 3, dim + 3, tokens, positions, heads, dim, out);
    record(t, out, tokens * positions * sizeof(float));
}

static void try_quantize(trial *t, size_t rows, size_t columns) {
    matrix m = random_matrix(t, BF16, rows, columns);
    uint8_t *out = borrow(t, rows * row_bytes(INT8, columns));
    expect(t, !df_quantize_int8(t->c->kernel, m.data, rows, columns, out), "finite weights are quantised");
    record(t, out, rows * row_bytes(INT8, columns));
}

static void try_crc(trial *t, size_t size) {
    const uint8_t *data = random_matrix(t, MXFP4, 1, 2 * size).data;
    uint32_t crc = df_crc32c(t->c->kernel, 7, data, size);
    expect(t, df_crc32c(t->c->kernel, 0, (const uint8_t *)"123456789", 9) == 0xe3069283, "CRC32C's check value");
    record(t, &crc, sizeof crc);
}

static trial try_everything(const kernel *k, int threads) {
    static const size_t shapes[][3] = {/* tokens, rows, columns */
                                       {1, 1, 1},   {1, 211, 1088}, {3, 5, 63},   {2, 7, 1025},
                                       {9, 101, 320}, {14, 13, 2100}, {103, 26, 96}};
    trial t = {.c = df_open(k, threads), .random = 1};
    if (!t.c) abort();
    for (int format = BF16; format <= MXFP4; format++) {
        for (size_t i = 0; i < COUNT(shapes); i++) try_matmul(&t, format, shapes[i][0], shapes[i][1], shapes[i][2]);
        for (size_t tokens = 1; tokens <= 12; tokens++) try_matmul(&t, format, tokens, 7, 1152);
    }
    try_every_code(&t, 1);
    try_every_code(&t, 64);
    try_expert(&t, 1, 128, 64);
    try_expert(&t, 99, 32, 96);
    for (size_t n = 1; n < 2000; n = 3 * n + 2) try_rowwise(&t, 1 + n % 31, n);
    try_kda(&t, 3, 2, 21);
    try_kda(&t, 2, 3, 128);
    try_attention(&t, BF16, 18, 70, 3, 37);
    try_attention(&t, INT8, 2, 513, 2, 64);
    try_attention(&t, BF16, 1, 9, 50, 128);
    try_index(&t, 2, 1031, 5, 21);
    try_index(&t, 1, 3, 50, 7);
    for (size_t n = 1; n < 500; n = 3 * n + 1) try_quantize(&t, 3, n);
    for (size_t n = 1; n < 100000; n = 7 * n + 2) try_crc(&t, n);
    df_close(t.c);
    return t;
}

int main(void) {
    static const char *const names[] = {"scalar", "neon", "avx2", "avx512"};
    int failures = 0;
    uint32_t expected = 0;
    for (size_t i = 0; i < COUNT(names); i++) {
        const kernel *k = df_kernel(names[i]);
        if (!k) continue;
        trial t = try_everything(k, i ? 3 : 1);
        if (!i) expected = t.digest;
        expect(&t, t.digest == expected, "the bits are those of the scalar kernel on one thread");
        printf("%-6s %08x %s\n", names[i], t.digest, t.failures ? "FAILED" : "ok");
        failures += t.failures;
    }
    return failures != 0;
}
