/* The self-test. It runs every operation on awkward shapes with each instruction set that this CPU has, and prints a
 * digest of all the results' bits, which is the same on every machine. Buffers have their exact sizes, so that a
 * sanitizer sees any stray access. */

#include <stdio.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef struct {
    context *c;
    uint64_t random;
    uint32_t digest;
    uint32_t earlier[3]; /* the digest up to the exact BF16, INT8 and MXFP4; up to the tower; up to the 2-bit formats */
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

typedef struct {
    int format;
    size_t rows, columns;
    const uint8_t *data, *extra; /* as df_matmul takes them */
} sample;

/* A copy of exactly `size` bytes, at an address that is only even. */
static uint8_t *misaligned(trial *t, const uint8_t *data, size_t size) {
    return memcpy((uint8_t *)borrow(t, 2 + size) + 2, data, size);
}

/* One bf16 weight in 200 is so small that its group does not pack. */
static sample encoded_matrix(trial *t, int format, size_t rows, size_t columns) {
    uint8_t *bf16 = malloc(2 * rows * columns), *out = malloc(3 * rows * round_up(2 * columns, BF16_GROUP));
    if (!bf16 || !out) abort();
    for (size_t i = 0; i < rows * columns; i++) {
        float weight = uniform(t) / 8;
        write_bf16(bf16 + 2 * i, next_random(t) % 200 ? weight : weight * 0x1p-20f);
    }
    size_t size = df_encode(t->c->kernel, format, bf16, rows, columns, out);
    const uint8_t *data = misaligned(t, out, size);
    add_to_digest(t, data, size);
    if (format == PACKED) {
        df_unpack(t->c->kernel, data, size, rows, columns, out);
        expect(t, !memcmp(out, bf16, 2 * rows * columns), "packing loses nothing");
    }
    free(bf16), free(out);
    return (sample){format, rows, columns, data, data + size};
}

/* Any magnitudes will do, so these are random, and not GGUF's. */
static uint8_t iq2_grid[512][8], iq3_grid[256][4];

/* Half of the scales are subnormal. */
static sample two_bit_matrix(trial *t, int format, size_t rows, size_t columns) {
    size_t size = rows * row_bytes(format, columns);
    uint8_t *data = (uint8_t *)borrow(t, 2 + size) + 2;
    for (size_t i = 0; i < size; i++) data[i] = (uint8_t)next_random(t);
    for (size_t i = 0; i < size; i += FORMAT[format].block_bytes) data[i + 1] &= 0x87;
    return (sample){format, rows, columns, data, NULL};
}

/* At the least alignment that the format allows. */
static sample random_matrix(trial *t, int format, size_t rows, size_t columns) {
    if (is_two_bit(format)) return two_bit_matrix(t, format, rows, columns);
    if (FORMAT[format].multiple == GROUP) return encoded_matrix(t, format, rows, columns);
    size_t size = rows * row_bytes(format, columns), offset = format == MXFP4 ? 1 : 2;
    size_t n_scales = format == MXFP4 ? rows * columns / 32 : 0;
    uint8_t *data = (uint8_t *)borrow(t, offset + size) + offset, *scales = borrow(t, n_scales);
    for (size_t i = 0; i < size; i++) data[i] = (uint8_t)next_random(t);
    for (size_t i = 0; i < n_scales; i++) scales[i] = (uint8_t)(118 + next_random(t) % 6);
    for (size_t i = 0; format == BF16 && i < size; i += 2) write_bf16(data + i, uniform(t) / 8);
    for (size_t end = 0; format == INT8 && (end += row_bytes(INT8, columns)) <= size;)
        for (size_t i = end - scale_bytes(INT8, columns); i < end; i += 2)
            write_bf16(data + i, (2 + uniform(t)) / 2048);
    return (sample){format, rows, columns, data, scales};
}

/* These two come straight from the formats' definitions. */

static double two_bit_weight(int format, const uint8_t *block, int j) {
    uint32_t code = block[2 + j / 8 * 2] | block[3 + j / 8 * 2] << 8, signs = code >> 9;
    double size = iq2_grid[code & 511][j % 8] * ((block[66 + j / 32] >> j / 16 % 2 * 4 & 15) + 0.5) / 4;
    if (format == IQ3_XXS) {
        code = (uint32_t)read_int32(block + 66 + j / 32 * 4), signs = code >> j / 8 % 4 * 7 & 127;
        size = iq3_grid[block[2 + j / 4]][j % 4] * ((code >> 28) + 0.5) / 2;
    }
    int is_negative = j % 8 == 7 ? __builtin_parity(signs) : (int)(signs >> j % 8 & 1);
    return (is_negative != block[1] >> 7 ? -size : size) * (block[0] | (block[1] & 7) << 8) * 0x1p-24;
}

static double weight_at(const sample *s, size_t row, size_t column) {
    static const double magnitudes[8] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    matrix m = described(s->format, s->data, s->extra, s->rows, s->columns);
    if (is_two_bit(m.format))
        return two_bit_weight(m.format, row_at(m.format, &m, row, column - column % IQ_BLOCK).codes, column % IQ_BLOCK);
    stored_row group = row_at(m.format, &m, row, column / GROUP * GROUP);
    const uint8_t *b = group.codes;
    int j = column % GROUP, place = packed_place(j), code;
    switch (m.format) {
    case BF16: return read_bf16(b + 2 * j);
    case PACKED:
        if (*group.scales == ESCAPED) return read_bf16(m.apart + BF16_GROUP * read_int32(b) + 2 * j);
        code = b[GROUP + place % 32] >> place / 32 * 4 & 15;
        return read_bf16((uint8_t[]){b[place], (uint8_t)((*group.scales - code % 8) | code / 8 << 7)});
    case INT8: return (double)(int8_t)b[j] * read_bf16(group.scales);
    case INT6:
        code = j < 48 ? b[j] : b[j - 48] % 4 * 64 + b[j - 32] % 4 * 16 + b[j - 16] % 4 * 4;
        return (double)(int8_t)code * read_bf16(group.scales);
    case INT4: return (double)INT4_VALUES[b[j / 2] >> j % 2 * 4 & 15] * read_bf16(group.scales);
    default:
        code = b[j / 2] >> j % 2 * 4 & 15;
        return (code & 8 ? -1 : 1) * magnitudes[code & 7] * from_bits((uint32_t)group.scales[j / 32] << 23);
    }
}

static void try_matmul(trial *t, int format, size_t tokens, size_t rows, size_t columns) {
    sample m = random_matrix(t, format, rows, format == MXFP4 ? round_up(columns, 32) : columns);
    float *x = random_floats(t, tokens * m.columns, 1), *out = random_floats(t, tokens * rows, 1);
    df_matmul(t->c, format, m.data, m.extra, rows, m.columns, x, m.columns, tokens, out, rows);
    double error = 0, size = 0, *weights = borrow(t, m.columns * sizeof(double));
    for (size_t row = 0; row < rows; row += 3) {
        for (size_t j = 0; j < m.columns; j++) weights[j] = weight_at(&m, row, j);
        for (size_t token = 0; token < tokens; token++) {
            double wrong = out[token * rows + row];
            for (size_t j = 0; j < m.columns; j++) {
                double term = weights[j] * x[token * m.columns + j];
                wrong -= term;
                size += term * term;
            }
            error += wrong * wrong;
        }
    }
    if (t->c->approx) expect(t, error <= 1e-4 * size, "an integer matmul is within 1e-2 of fp64");
    else expect(t, error <= 1e-12 * size, "matmul is within 1e-6 of fp64");
    float *alone = borrow(t, rows * sizeof(float));
    df_matmul(t->c, format, m.data, m.extra, rows, m.columns, x, m.columns, 1, alone, rows);
    expect(t, !memcmp(alone, out, rows * sizeof(float)), "a token has the same bits alone");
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
    sample m = {MXFP4, ROWS, 64, codes, scales};
    int exact = 1;
    for (size_t i = 0; i < 64 * ROWS; i++) /* scale 0 is half of scale 1 */
        exact &= out[i] == (i % ROWS ? weight_at(&m, i % ROWS, i / ROWS) : weight_at(&m, 1, i / ROWS) / 2);
    expect(t, exact, "every MXFP4 code decodes exactly");
    record(t, out, 64 * ROWS * sizeof(float));
}

static void try_expert(trial *t, int format, int down_format, size_t tokens, size_t width, size_t latent) {
    sample gate = random_matrix(t, format, width, latent), up = random_matrix(t, format, width, latent);
    sample down = random_matrix(t, down_format, latent, width);
    float *x = random_floats(t, tokens * latent, 4), *out = random_floats(t, tokens * latent, 0);
    df_expert(t->c, format, gate.data, gate.extra, format, up.data, up.extra, down_format, down.data, down.extra, width,
              latent, x, latent, tokens, 4, 25, out);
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

/* The functions of rows.h add nothing to the digest: each must give the bits of the operations that it stands for. */
static void try_stack(trial *t, size_t tokens, size_t terms, size_t n) {
    size_t vectors = tokens * terms, size = tokens * n * sizeof(float);
    float *x = random_floats(t, vectors * n, 3), *weight = random_floats(t, n, 1), *normed = borrow(t, terms * size);
    float *scores = random_floats(t, vectors, 0), *shares = random_floats(t, vectors, 0);
    float *expected = borrow(t, size), *out = borrow(t, size), *gates = borrow(t, terms * size);
    int64_t *index = borrow(t, vectors * sizeof(int64_t));
    stack_part stack = {x, terms};
    df_rms_norm(t->c, x, weight, vectors, n, 1e-5f, normed);
    df_row_sum(t->c, normed, vectors, n, scores);
    df_softmax(t->c, scores, tokens, terms, shares);
    df_weighted_sum(t->c, shares, x, tokens, terms, n, expected);
    df_mix(t->c, &stack, tokens, terms, n, weight, 1e-5f, out);
    expect(t, !memcmp(out, expected, size), "AttnRes in one step has the bits of its four");
    for (size_t i = 0; i < vectors; i++) index[i] = (int64_t)i;
    df_weigh(t->c, &stack, tokens, terms, n, index, shares, out);
    expect(t, !memcmp(out, expected, size), "a weighted sum through an index has the bits of one without");

    df_top(t->c, scores, tokens, terms, 1, index);
    for (size_t i = 0; i < vectors; i++)
        expect(t, scores[i] <= scores[i / terms * terms + (size_t)index[i / terms]], "the top value is the largest");

    df_pairwise(t->c, 1, x, vectors, n, x, n, gates);
    df_row_sum(t->c, gates, vectors, n, scores);
    df_product_sums(t->c, &stack, tokens, terms, n, NULL, NULL, shares);
    expect(t, !memcmp(shares, scores, vectors * sizeof(float)), "sums of squares have the bits of their two steps");
    df_stepwise_norm(t->c, x, weight, tokens, n, 1e-5f, out);
    for (size_t i = 0; i < tokens * n; i++)
        expected[i] = x[i] * (1 / square_root(scores[i / n] / n + 1e-5f)) * weight[i % n];
    expect(t, !memcmp(out, expected, size), "the stepwise norm rounds every step");

    float *gate = random_floats(t, vectors * n, 5);
    df_sigmoid(t->c, gate, vectors * n, gates);
    df_pairwise(t->c, 1, normed, vectors, n, gates, n, normed);
    df_gated_norm(t->c, x, gate, weight, tokens, terms, n, 1e-5f);
    expect(t, !memcmp(x, normed, terms * size), "the gated norm has the bits of its three steps");
    record(t, out, 0);
}

static void try_convolve(trial *t, size_t tokens, size_t channels, size_t width) {
    size_t kept = width - 1, row = channels * sizeof(float);
    float *inputs = random_floats(t, (kept + tokens) * channels, 3), *taps = random_floats(t, channels * width, 1);
    float *x = borrow(t, tokens * row), *expected = borrow(t, tokens * row), *history = borrow(t, kept * row);
    df_conv(t->c, inputs, taps, tokens, channels, width, expected);
    df_copy_rows(t->c, inputs + kept * channels, channels, NULL, tokens, channels, x, channels);
    df_convolve(t->c, x, taps, inputs, tokens, channels, width, history);
    expect(t, !memcmp(x, expected, tokens * row), "a convolution has the same bits in place");
    expect(t, !memcmp(history, inputs + tokens * channels, kept * row), "a convolution keeps its last inputs");
    record(t, x, 0);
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
    sample kv_b = random_matrix(t, format, heads * (nope + value), rank);
    float *q = random_floats(t, tokens * heads * (nope + rope), 8);
    float *latents = random_floats(t, positions * (rank + rope), 1);
    float *out = random_floats(t, tokens * heads * value, 0);
    df_latent_attention(t->c, q, format, kv_b.data, kv_b.extra, latents, tokens, positions, heads, nope, rope, value,
                        rank, 0.25f, out);
    record(t, out, tokens * heads * value * sizeof(float));
}

static void try_index(trial *t, size_t tokens, size_t positions, size_t heads, size_t dim) {
    float *q = random_floats(t, tokens * heads * dim, 2), *weights = random_floats(t, tokens * heads, 1);
    float *keys = random_floats(t, positions * (dim + 3), 1), *out = random_floats(t, tokens * positions, 0);
    df_index_scores(t->c, q, weights, keys + 3, dim + 3, tokens, positions, heads, dim, out);
    record(t, out, tokens * positions * sizeof(float));
}

static void try_tower(trial *t, size_t queries, size_t positions, size_t dim) {
    size_t n = queries * dim;
    float *q = random_floats(t, n, 12), *k = random_floats(t, positions * dim, 1);
    float *v = random_floats(t, positions * (dim + 3), 1), *out = random_floats(t, n, 0);
    for (int by_erf = 0; by_erf < 2; by_erf++) {
        df_gelu(t->c, q, n, by_erf, out);
        add_to_digest(t, out, n * sizeof(float));
    }
    df_full_attention(t->c, q, k, dim, v + 3, dim + 3, queries, positions, dim, 0.25f, out);
    record(t, out, n * sizeof(float));
}

static void try_quantize(trial *t, size_t rows, size_t columns) {
    sample m = random_matrix(t, BF16, rows, columns);
    uint8_t *out = borrow(t, rows * row_bytes(INT8, columns));
    expect(t, df_encode(t->c->kernel, INT8, m.data, rows, columns, out) != SIZE_MAX, "finite weights are quantised");
    record(t, out, rows * row_bytes(INT8, columns));
}

static void try_crc(trial *t, size_t size) {
    const uint8_t *data = random_matrix(t, MXFP4, 1, 2 * size).data;
    uint32_t crc = df_crc32c(t->c->kernel, 7, data, size);
    expect(t, df_crc32c(t->c->kernel, 0, (const uint8_t *)"123456789", 9) == 0xe3069283, "CRC32C's check value");
    record(t, &crc, sizeof crc);
}

static void try_shapes(trial *t, int format) {
    static const size_t shapes[][3] = {/* tokens, rows, columns */
                                       {1, 1, 1},   {1, 211, 1088}, {3, 5, 63},   {2, 7, 1025},
                                       {9, 101, 320}, {14, 13, 2100}, {103, 26, 96}};
    for (size_t i = 0; i < COUNT(shapes); i++) try_matmul(t, format, shapes[i][0], shapes[i][1], shapes[i][2]);
    for (size_t tokens = 1; tokens <= 12; tokens++) try_matmul(t, format, tokens, 7, 1152);
}

/* Twice, so that a CPU with a dot product instruction also runs the code for those without. */
static void try_integers(trial *t) {
    df_approximate(t->c);
    for (int round = 0; round < 2; round++, t->c->fast_dots = 0)
        for (int format = 0; !is_two_bit(format); format++) {
            if (!FORMAT[format].largest) continue;
            try_matmul(t, format, 1, 113, 1024);
            try_matmul(t, format, 7, 19, 577);
            try_matmul(t, format, 97, 3, 1600);
        }
}

/* Exactly, and then by integers with and without a dot product instruction. */
static void try_two_bit(trial *t) {
    for (size_t i = 0; i < sizeof iq2_grid; i++) iq2_grid[i / 8][i % 8] = next_random(t) % (LARGEST_ENTRY + 1);
    for (size_t i = 0; i < sizeof iq3_grid; i++) iq3_grid[i / 4][i % 4] = next_random(t) % (LARGEST_ENTRY + 1);
    df_set_grids((const uint8_t *)iq2_grid, (const uint8_t *)iq3_grid);
    t->c->approx = 0;
    for (int round = 0; round < 3; round++) {
        if (round) df_approximate(t->c);
        if (round == 2) t->c->fast_dots = 0;
        for (int format = IQ2_XS; format < FORMATS; format++) {
            try_matmul(t, format, 1, 113, 2304);
            try_matmul(t, format, 51, 5, 256);
            for (size_t tokens = 2; tokens <= (round ? 3 : 13); tokens++) try_matmul(t, format, tokens, 7, 1280);
        }
        try_expert(t, IQ2_XS, IQ3_XXS, 2, 256, 256);
    }
}

static trial try_everything(const kernel *k, int threads) {
    trial t = {.c = df_open(k, threads), .random = 1};
    if (!t.c) abort();
    for (int format = BF16; format <= MXFP4; format++) try_shapes(&t, format);
    try_every_code(&t, 1);
    try_every_code(&t, 64);
    try_expert(&t, MXFP4, MXFP4, 1, 128, 64);
    try_expert(&t, MXFP4, MXFP4, 99, 32, 96);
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
    t.earlier[0] = t.digest;
    for (int format = PACKED; !is_two_bit(format); format++) {
        try_shapes(&t, format);
        try_attention(&t, format, 3, 20, 3, 70);
    }
    for (size_t tokens = 13; tokens <= 17; tokens++) try_matmul(&t, INT8, tokens, 53, 192);
    try_integers(&t);
    t.earlier[1] = t.digest;
    try_tower(&t, 1, 1, 4);
    try_tower(&t, 53, 131, 21);
    try_stack(&t, 1, 1, 5);
    try_stack(&t, 19, 7, 531);
    try_convolve(&t, 1, 3, 4);
    try_convolve(&t, 67, RUN + 21, 4);
    t.earlier[2] = t.digest;
    try_two_bit(&t);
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
        const char *verdict = t.failures ? "FAILED" : "ok";
        printf("%-6s %08x-%08x-%08x-%08x %s\n", names[i], t.earlier[0], t.earlier[1], t.earlier[2], t.digest, verdict);
        failures += t.failures;
    }
    return failures != 0;
}
