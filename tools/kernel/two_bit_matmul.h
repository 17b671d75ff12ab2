/* x times the transpose of a 2-bit matrix: with K3_APPROX, or exactly for a few tokens. More go by matmul.h's panels.
 *
 * A slab of four rows is looked up into the L1 cache, and the tokens pass over it. A lane is 16 columns and not, as in
 * integer.h, a row, which saves transposing weights that are costly enough to look up. */

#define LANE_ROWS 4         /* in a tile: what add_sums folds at once */
#define EXACT_TOKENS 6      /* up to this many, making floats of the codes for each pair is cheaper than a panel */
#define LANE_TOKEN_BLOCK 48 /* whose rounded activations stay in the L2 cache */

INLINE void quantize_lanes(const float *restrict x, lane_block *restrict to) {
    uint8_t codes[IQ_BLOCK];
    ROLLED for (int b = 0; b < IQ_BLOCK / DOT_BLOCK; b++)
        to->scales[2 * b] = to->scales[2 * b + 1] = step_of_block(x + b * DOT_BLOCK);
    ROLLED for (int b = 0; b < IQ_BLOCK / DOT_BLOCK; b++) {
        float inverse = 1 / to->scales[2 * b];
        for (int j = b * DOT_BLOCK; j < (b + 1) * DOT_BLOCK; j++)
            codes[j] = (uint8_t)to_bits(x[j] * inverse + ROUNDER);
    }
    ROLLED for (int p = 0; p < PARTS; p++) {
        words steps[4], start = {0};
        transpose_runs(codes + 16 * p * WIDTH, 16, steps);
        UNROLL for (int i = 0; i < 4; i++) {
            memcpy(to->codes[i] + 4 * p * WIDTH, steps + i, sizeof(words));
            if (LANE_BIAS) start = dot_lanes(0, (words){0} + 0x01010101u * LANE_BIAS, steps[i], start);
        }
        start = -start;
        memcpy(to->starts + p * WIDTH, &start, sizeof start);
    }
}

/* Of a token's activations in a slab. */
INLINE size_t slab_floats(int way) {
    return way == EXACTLY ? SLAB : SLAB / IQ_BLOCK * sizeof(lane_block) / sizeof(float);
}

/* A unit is [slab, token], and the activations lie in that order. */
FUNCTION void prepare_lanes_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const two_bit_job *job = argument;
    for (size_t unit = begin; unit < end; unit++) {
        size_t column = unit / job->tokens * SLAB, columns = least(SLAB, job->weights->columns - column);
        const float *x = job->x + unit % job->tokens * job->x_stride + column;
        float *to = job->packed + unit * slab_floats(job->way);
        if (job->way == EXACTLY) pack_row(IQ2_XS, x, columns, (placement){to, WIDTH, PART_FLOATS});
        for (size_t b = 0; job->way != EXACTLY && b < columns / IQ_BLOCK; b++)
            quantize_lanes(x + b * IQ_BLOCK, (lane_block *)to + b);
    }
}

/* One reg of a block of a tile, added to chains [token, row]. */
INLINE void add_exactly(int tokens, const looked_up *w, size_t block, size_t part, const float *x, reg *chains) {
    reg sums[2 * LANE_ROWS];
    UNROLL for (int i = 0; i < tokens * LANE_ROWS; i++) sums[i] = splat(0);
    UNROLL for (int j = 0; j < 16; j++)
        UNROLL for (int r = 0; r < LANE_ROWS; r++)
            UNROLL for (int t = 0; t < tokens; t++) {
                reg a = load(x + t * SLAB + part * PART_FLOATS + (16 * block + j) * WIDTH);
                sums[t * LANE_ROWS + r] = fused(column_of(w + r, block, part, j), a, sums[t * LANE_ROWS + r]);
            }
    UNROLL for (int i = 0; i < tokens * LANE_ROWS; i++)
        chains[i] = fused(sums[i], load(w[i % LANE_ROWS].scales[block] + part * WIDTH), chains[i]);
}

INLINE void add_by_integers(int fast, int tokens, const looked_up *w, size_t block, size_t part, const lane_block *x,
                            reg *chains) {
    UNROLL for (int r = 0; r < LANE_ROWS; r++)
        UNROLL for (int t = 0; t < tokens; t++) {
            const lane_block *a = x + t * (SLAB / IQ_BLOCK) + block;
            words dot = LANE_BIAS ? load_words(a->starts + part * WIDTH) : (words){0};
            UNROLL for (int i = 0; i < 4; i++)
                dot = dot_lanes(fast, load_words(w[r].codes[4 * block + i] + part * sizeof(words)),
                                load_words(a->codes[i] + part * sizeof(words)), dot);
            reg scale = load(w[r].scales[block] + part * WIDTH) * load(a->scales + part * WIDTH);
            chains[t * LANE_ROWS + r] = fused(to_floats(dot), scale, chains[t * LANE_ROWS + r]);
        }
}

/* A slab of a tile for one token or two, added to their sums [token, row]. */
INLINE void add_lanes(int way, int tokens, const looked_up *w, size_t blocks, const float *x, float *sums) {
    vec chains[2 * LANE_ROWS];
    ROLLED for (size_t p = 0; p < PARTS; p++) {
        reg tile[2 * LANE_ROWS];
        UNROLL for (int i = 0; i < tokens * LANE_ROWS; i++) tile[i] = splat(0);
        ROLLED for (size_t b = 0; b < blocks; b++) {
            if (way == EXACTLY) add_exactly(tokens, w, b, p, x, tile);
            else add_by_integers(way == BY_FAST_DOTS, tokens, w, b, p, (const lane_block *)x, tile);
        }
        UNROLL for (int i = 0; i < tokens * LANE_ROWS; i++) chains[i].part[p] = tile[i];
    }
    UNROLL for (int t = 0; t < tokens; t++) add_sums(chains + t * LANE_ROWS, sums + t * LANE_ROWS);
}

/* For one token the activations take the signs, which spares the weights a bias. Four products fit 16 bits. */
INLINE words dot_once(int fast, const found *f, const lane_block *x, size_t part) {
    words a[4], dot = {0};
    UNROLL for (int i = 0; i < 4; i++) a[i] = with_signs(f, i, load_words(x->codes[i] + part * sizeof(words)));
#if UNSIGNED_DOTS
    if (!fast) {
        UNROLL for (int i = 0; i < 4; i++) a[i] = pair_products(f->sizes[i], a[i]);
        return widen_halves(add_halves(a[0], a[1])) + widen_halves(add_halves(a[2], a[3]));
    }
#endif
    UNROLL for (int i = 0; i < 4; i++) dot = dot_lanes(fast, f->sizes[i], a[i], dot);
    return dot;
}

/* One token's integers go straight from the lookups to the dot products. */
INLINE void add_lanes_once(int format, int fast, const uint8_t *const *rows, size_t blocks, const lane_block *x,
                           float *sums) {
    vec chains[LANE_ROWS];
    ROLLED for (int r = 0; r < LANE_ROWS; r++) {
        const uint8_t *block = rows[r];
        vec own;
        clear(&own, 1);
        ROLLED for (size_t b = 0; b < blocks; b++, block += FORMAT[format].block_bytes) {
            prefetch_block(format, block);
            UNROLL for (size_t p = 0; p < PARTS; p++) {
                found f = look_up_part(format, block, p, 1);
                reg dot = to_floats(dot_once(fast, &f, x + b, p));
                own.part[p] = fused(dot, f.scale * load(x[b].scales + p * WIDTH), own.part[p]);
            }
        }
        chains[r] = own;
    }
    add_sums(chains, sums);
}

/* Any number of tokens, in pairs where the registers allow. The scalar kernel keeps to the plainest route. */
INLINE void add_slab(int way, int format, size_t tokens, const uint8_t *const *rows, size_t blocks, const float *x,
                     float *sums) {
    if (way != EXACTLY && WIDTH > 1 && tokens == 1) {
        const lane_block *rounded = (const lane_block *)x;
        switch (format) { EACH_TWO_BIT_FORMAT(CASE, add_lanes_once, way == BY_FAST_DOTS, rows, blocks, rounded, sums) }
        return;
    }
    looked_up w[LANE_ROWS];
    look_up_slab(format, way == EXACTLY, rows, LANE_ROWS, blocks, w);
    size_t t = 0, paired = WIDTH > 1 && (WIDTH != 8 || way == EXACTLY) ? tokens - tokens % 2 : 0;
    ROLLED for (; t < paired; t += 2) add_lanes(way, 2, w, blocks, x + t * slab_floats(way), sums + t * LANE_ROWS);
    ROLLED for (; t < tokens; t++) add_lanes(way, 1, w, blocks, x + t * slab_floats(way), sums + t * LANE_ROWS);
}

/* A unit is a tile. Its rows lie far apart, so that each continues a stream through memory. */
FUNCTION void two_bit_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    int (*const has_fast_dots)(void) = FAST_DOTS;
    const two_bit_job *job = argument;
    const matrix *m = job->weights;
    size_t spread = end - begin, tokens = job->tokens, stride = row_bytes(m->format, m->columns);
    size_t slab_bytes = code_bytes(m->format, SLAB);
    for (size_t first = begin * LANE_ROWS; first < begin * LANE_ROWS + spread; first++) {
        float sums[LANE_TOKEN_BLOCK * LANE_ROWS];
        memset(sums, 0, tokens * LANE_ROWS * sizeof(float));
        for (size_t slab = 0; slab * SLAB < m->columns; slab++) {
            size_t blocks = least(SLAB, m->columns - slab * SLAB) / IQ_BLOCK;
            const uint8_t *rows[LANE_ROWS];
            UNROLL for (size_t r = 0; r < LANE_ROWS; r++)
                rows[r] = m->data + least(first + r * spread, m->rows - 1) * stride + slab * slab_bytes;
            const float *x = job->packed + slab * tokens * slab_floats(job->way);
            switch (job->way) {
                CASE(EXACTLY, add_slab, m->format, tokens, rows, blocks, x, sums)
                CASE(BY_INTEGERS, add_slab, m->format, tokens, rows, blocks, x, sums)
            default:
                if (has_fast_dots) add_slab(BY_FAST_DOTS, m->format, tokens, rows, blocks, x, sums);
            }
        }
        for (size_t r = 0; r < LANE_ROWS && first + r * spread < m->rows; r++)
            ROLLED for (size_t t = 0; t < tokens; t++)
                job->out[t * job->out_stride + first + r * spread] = sums[t * LANE_ROWS + r];
    }
}

FUNCTION int run_two_bit_matmul(context *c, const matrix *m, const float *x, size_t x_stride, size_t tokens, float *out,
                                size_t out_stride) {
    if (!c->approx && tokens > EXACT_TOKENS) return run_matmul(c, m, x, x_stride, tokens, out, out_stride);
    int way = !c->approx ? EXACTLY : c->fast_dots ? BY_FAST_DOTS : BY_INTEGERS;
    size_t slabs = ceil_div(m->columns, SLAB);
    for (size_t first = 0, n; first < tokens; first += n) {
        n = next_token_block(tokens - first, LANE_TOKEN_BLOCK);
        float *packed = reserve(&c->packed, slabs * n * slab_floats(way));
        if (!packed) return 1;
        two_bit_job job = {m, x + first * x_stride, packed, out + first * out_stride, x_stride, out_stride, n, way};
        pool_run(&c->pool, prepare_lanes_task, &job, slabs * n, ANY, n * m->columns * 16);
        pool_run(&c->pool, two_bit_task, &job, ceil_div(m->rows, LANE_ROWS), ANY, n * m->rows * m->columns);
    }
    return 0;
}
