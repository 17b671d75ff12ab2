/* K3_APPROX: x times the transpose of a matrix by integer dot products. The top of fused_gemv.c defines the result.
 *
 * A lane is a row. A tile of WIDTH rows is transposed as it is loaded, a group at a time, so that each lane holds four
 * codes of its own row, and every token passes over it. Nothing is ever summed across lanes, so the result cannot
 * depend on WIDTH. `fast` says whether the CPU has a dot product instruction. */

#define STRIPE 512           /* columns whose scales one transposition brings: 16 bytes in every format */
#define DOT_TOKENS 4         /* whose sums are under way together */
#define DOT_CHUNK 96         /* rows that share one fetch of a slab's activations into the L2 cache */
#define DOT_SLAB_BLOCKS 2048 /* of all tokens together, in a slab */

/* What is added to every weight, where dot products want one side unsigned. Without a dot product instruction, a pair
 * of products must fit 16 bits, which those of large codes would not. They get no bias, and the activations give them
 * their signs instead. */
INLINE int bias_of(int format, int fast) {
    return !UNSIGNED_DOTS ? 0 : FORMAT[format].largest < 128 || fast ? FORMAT[format].largest : 0;
}

INLINE int takes_signs(int format, int fast) { return UNSIGNED_DOTS && !bias_of(format, fast); }

INLINE void quantize_block(int order, int bias, int gives_signs, const float *restrict x, quantized *restrict to) {
    typedef int8_t bytes __attribute__((vector_size(DOT_BLOCK / 2)));
    typedef int32_t integers __attribute__((vector_size(DOT_BLOCK / 2 * 4)));
    int32_t largest = 0x0d800000, start = 0; /* at least 2^-100, so that the scale is a normal number */
    ROLLED for (int j = 0; j < DOT_BLOCK; j++) {
        int32_t bits = (int32_t)(to_bits(x[j]) & 0x7fffffff);
        largest = bits > largest ? bits : largest;
    }
    to->scale = from_bits((uint32_t)largest) / 127;
    float rounded[DOT_BLOCK];
    UNROLL for (int j = 0; j < DOT_BLOCK; j += WIDTH)
        store(rounded + j, load(x + j) * splat(1 / to->scale) + splat(ROUNDER));
    integers to_add = {0};
    UNROLL for (int j = 0; j < DOT_BLOCK; j += DOT_BLOCK / 2) {
        integers whole;
        memcpy(&whole, rounded + j, sizeof whole);
        whole = (whole & 127) - (whole & 128);
        to_add -= gives_signs ? whole & whole >> 31 : whole * bias; /* x w = |x| ~w + |x| where x < 0 */
        bytes codes = __builtin_convertvector(whole, bytes), signs = codes >> 7;
        if (gives_signs) codes = (codes ^ signs) - signs, memcpy(to->signs + j, &signs, sizeof signs);
        if (order == MXFP4) { /* the even columns, which are low nibbles, and then the odd ones */
            bytes sorted = {codes[0], codes[2], codes[4], codes[6], codes[8], codes[10], codes[12], codes[14],
                            codes[1], codes[3], codes[5], codes[7], codes[9], codes[11], codes[13], codes[15]};
            memcpy(to->codes + j / 2, &sorted, 8), memcpy(to->codes + 16 + j / 2, (int8_t *)&sorted + 8, 8);
        } else {
            memcpy(to->codes + j, &codes, sizeof codes);
        }
    }
    UNROLL for (int j = 0; j < DOT_BLOCK / 2; j++) start += to_add[j];
    to->start = start;
}

/* A unit is a token. The activations are quantised as [block, token]. */
FUNCTION void quantize_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const integer_job *job = argument;
    size_t columns = job->weights->columns;
    int format = job->weights->format, bias = bias_of(format, job->fast), gives_signs = takes_signs(format, job->fast);
    for (size_t token = begin; token < end; token++)
        for (size_t j = 0; j < round_up(columns, GROUP); j += DOT_BLOCK) {
            float tail[DOT_BLOCK];
            const float *x = job->x + token * job->x_stride, *from = tail;
            if (j + DOT_BLOCK <= columns) {
                from = x + j;
            } else {
                memset(tail, 0, sizeof tail);
                if (j < columns) memcpy(tail, x + j, (columns - j) * sizeof(float));
            }
            quantized *to = job->blocks + j / DOT_BLOCK * job->tokens + token;
            if (FORMAT[format].order == MXFP4) quantize_block(MXFP4, bias, 0, from, to);
            else if (gives_signs) quantize_block(INT8, 0, 1, from, to);
            else quantize_block(INT8, bias, 0, from, to);
            if (format == MXFP4) to->scale *= 0.5f; /* its values are doubled, to be integers */
        }
}

/* The integers that the low or the high nibbles stand for. */
INLINE words nibble_integers(int format, int fast, words both, int high) {
    int8_t table[16];
    UNROLL for (int i = 0; i < 16; i++)
        table[i] = (int8_t)((format == MXFP4 ? MXFP4_DOUBLED : INT4_VALUES)[i] + bias_of(format, fast));
    return look_up(table, both >> 4 * high & 0x0f0f0f0f);
}

/* A group of WIDTH rows, `stride` bytes apart, as 16 words of four integers each. */
INLINE void load_integers(int format, int fast, const uint8_t *codes, size_t stride, words *w) {
    if (FORMAT[format].order == MXFP4) {
        words both[8];
        transpose_runs(codes, stride, both);
        transpose_runs(codes + 16, stride, both + 4);
        UNROLL for (int i = 0; i < 16; i++) w[i] = nibble_integers(format, fast, both[i / 8 * 4 + i % 4], i / 4 % 2);
        return;
    }
    UNROLL for (int run = 0; run < 4; run++)
        if (format == INT8 || run < 3) transpose_runs(codes + 16 * run, stride, w + 4 * run);
    UNROLL for (int i = 0; i < 4; i++)
        if (format == INT6) w[12 + i] = LAST_INT6_CODES(w[i], w[4 + i], w[8 + i]);
    UNROLL for (int i = 0; i < 16; i++)
        if (bias_of(format, fast)) w[i] ^= 0x80808080;
}

/* Each row's scale for a block of a stripe. MXFP4's scale byte 0 counts as zero here, and 255 as infinity. */
INLINE reg block_scale(int format, const words *scales, size_t block) {
    words word = scales[block / 4];
    return as_reg(format == MXFP4 ? (word >> (uint32_t)(block % 4 * 8) & 255) << 23
                                  : word >> (uint32_t)(block / 2 % 2 * 16) << 16);
}

/* One block of `tokens` tokens, added to their sums. */
INLINE void add_block(int format, int fast, int tokens, const words *w, reg scale, const quantized *x, reg *sums) {
    dot_sum dots[DOT_TOKENS];
    UNROLL for (int t = 0; t < DOT_TOKENS; t++)
        if (t < tokens) dots[t] = (dot_sum){.whole = (words){0} + (uint32_t)(UNSIGNED_DOTS ? x[t].start : 0)};
    UNROLL for (int step = 0; step < DOT_BLOCK / 4; step++)
        UNROLL for (int t = 0; t < DOT_TOKENS; t++)
            if (t < tokens) dot_step(FORMAT[format].largest, fast, w[step], x + t, step, dots + t);
    UNROLL for (int t = 0; t < DOT_TOKENS; t++)
        if (t < tokens) sums[t] = fused(to_floats(dots[t].whole), scale * splat(x[t].scale), sums[t]);
}

#if UNSIGNED_DOTS
#include "x86_rows.h"
#endif

/* Up to STRIPE columns of a tile, for every token. The next tile is fetched meanwhile: from its start to its end where
 * tiles are multiplied whole, because memory is fastest so, and otherwise the same columns of each row. */
INLINE void add_stripe(int format, int fast, tile_stripe s, const quantized *x, size_t tokens, reg *sums) {
    size_t group_bytes = WIDTH * row_bytes(format, 2 * GROUP) / 2;
    words scales[4];
    transpose_runs(s.at.scales, s.scale_stride, scales);
    if (format == MXFP4 || !s.next) {
        ROLLED for (int r = 0; r < WIDTH; r++) prefetch_far(s.at.scales, (WIDTH + r) * s.scale_stride);
    }
#if UNSIGNED_DOTS
    if (format != INT6 && tokens == 1 && s.groups == STRIPE / GROUP && s.next) {
        add_stripe_by_rows(format, fast, s, scales, x, sums);
        return;
    }
#endif
    ROLLED for (size_t group = 0; group < s.groups; group++, x += 2 * tokens) {
        const uint8_t *codes = s.at.codes + group * code_bytes(format, GROUP);
        if (s.next) {
            UNROLL for (size_t at = 0; at < group_bytes; at += LINE) prefetch_far(s.next + group * group_bytes, at);
        } else {
            ROLLED for (int r = 0; r < WIDTH; r++) prefetch_far(codes, (WIDTH + r) * s.stride);
        }
        words w[16];
        load_integers(format, fast, codes, s.stride, w);
        reg first = block_scale(format, scales, 2 * group), second = block_scale(format, scales, 2 * group + 1);
        size_t t = 0;
        ROLLED for (; t + DOT_TOKENS <= tokens; t += DOT_TOKENS) {
            add_block(format, fast, DOT_TOKENS, w, first, x + t, sums + t);
            add_block(format, fast, DOT_TOKENS, w + 8, second, x + tokens + t, sums + t);
        }
        ROLLED for (; t < tokens; t++) {
            add_block(format, fast, 1, w, first, x + t, sums + t);
            add_block(format, fast, 1, w + 8, second, x + tokens + t, sums + t);
        }
    }
}

FUNCTION void run_stripe(const integer_job *job, const tile_stripe *s, const quantized *x, reg *sums) {
    int (*const has_fast_dots)(void) = FAST_DOTS;
    if (has_fast_dots && job->fast) {
        switch (job->weights->format) { EACH_INTEGER_FORMAT(CASE, add_stripe, 1, *s, x, job->tokens, sums) }
    } else {
        switch (job->weights->format) { EACH_INTEGER_FORMAT(CASE, add_stripe, 0, *s, x, job->tokens, sums) }
    }
}

/* A stripe that the matrix does not fill is copied among zeros, so that no load goes past its end. */
FUNCTION void multiply_stripe(const integer_job *job, size_t row, size_t column, int whole_rows, reg *sums) {
    const matrix *m = job->weights;
    size_t rows = least(WIDTH, m->rows - row), columns = least(STRIPE, m->columns - column);
    tile_stripe s = {row_at(m->format, m, row, column), row_bytes(m->format, m->columns),
                     scale_stride(m->format, m->columns), ceil_div(columns, GROUP), NULL};
    if (whole_rows) s.next = m->data + (row + WIDTH) * s.stride + WIDTH * row_bytes(m->format, column);
    uint8_t copy[WIDTH][STRIPE + 16];
    if (rows < WIDTH || columns < STRIPE) {
        memset(copy, 0, sizeof copy);
        for (size_t r = 0; r < rows; r++) {
            memcpy(copy[r], s.at.codes + r * s.stride, code_bytes(m->format, columns));
            memcpy(copy[r] + STRIPE, s.at.scales + r * s.scale_stride, scale_bytes(m->format, columns));
        }
        s = (tile_stripe){{copy[0], copy[0] + STRIPE}, sizeof *copy, sizeof *copy, s.groups, s.next};
    }
    run_stripe(job, &s, job->blocks + column / DOT_BLOCK * job->tokens, sums);
}

/* A unit is a tile. */
FUNCTION void integer_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const integer_job *job = argument;
    const matrix *m = job->weights;
    size_t tokens = job->tokens, slab = round_up(DOT_SLAB_BLOCKS / tokens * DOT_BLOCK, STRIPE);
    for (size_t first = begin * WIDTH, rows; first < least(end * WIDTH, m->rows); first += rows) {
        rows = least(DOT_CHUNK, least(end * WIDTH, m->rows) - first);
        reg sums[DOT_CHUNK / WIDTH * TOKEN_BLOCK]; /* [tile, token] */
        memset(sums, 0, ceil_div(rows, WIDTH) * tokens * sizeof(reg));
        for (size_t from = 0; from < m->columns; from += slab)
            for (size_t row = 0; row < rows; row += WIDTH)
                for (size_t column = from; column < least(from + slab, m->columns); column += STRIPE)
                    multiply_stripe(job, first + row, column, slab >= m->columns, sums + row / WIDTH * tokens);
        for (size_t t = 0; t < tokens; t++)
            for (size_t row = 0; row < rows; row += WIDTH)
                store_some(job->out + t * job->out_stride + first + row, sums[row / WIDTH * tokens + t], rows - row);
    }
}

FUNCTION int run_integer_matmul(context *c, const matrix *m, const float *x, size_t x_stride, size_t tokens, float *out,
                                size_t out_stride) {
    size_t blocks = round_up(m->columns, GROUP) / DOT_BLOCK;
    for (size_t first = 0, n; first < tokens; first += n) {
        n = next_token_block(tokens - first);
        quantized *room = (quantized *)reserve(&c->packed, n * blocks * sizeof(quantized) / sizeof(float));
        if (!room) return 1;
        integer_job job = {m, x + first * x_stride, room, out + first * out_stride, x_stride, out_stride, n,
                           c->fast_dots};
        pool_run(&c->pool, quantize_task, &job, n, ANY, n * m->columns * 32);
        pool_run(&c->pool, integer_task, &job, ceil_div(m->rows, WIDTH), ANY, n * m->rows * m->columns);
    }
    return 0;
}
