/* K3_APPROX for the 2-bit experts. The top of fused_gemv.c defines the result.
 *
 * A slab of four rows is looked up into the L1 cache, and all tokens pass over it. A lane is 16 columns and not, as in
 * integer.h, a row, which saves transposing weights that are costly enough to look up. */

#define LANE_ROWS 4                      /* in a tile: what add_sums folds at once */
#define LANE_TOKENS (WIDTH == 8 ? 1 : 2) /* share each load of the weights, where the registers allow */
#define LANE_TOKEN_BLOCK 48              /* whose activations stay in the L2 cache */
#define LANE_BIAS (UNSIGNED_DOTS ? LARGEST_ENTRY + 1 : 0)

/* A unit is [slab, token], and the activations lie in that order. */
FUNCTION void quantize_lanes_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const two_bit_job *job = argument;
    for (size_t unit = begin; unit < end; unit++) {
        size_t column = unit / job->tokens * SLAB, columns = least(SLAB, job->weights->columns - column);
        const float *x = job->x + unit % job->tokens * job->x_stride + column;
        lane_block *to = job->blocks + unit * (SLAB / IQ_BLOCK);
        for (const float *last = x + columns; x < last; x += IQ_BLOCK, to++) {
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
    }
}

/* A slab of a tile for `tokens` tokens, added to their sums [token, row]. */
INLINE void add_lanes(int fast, int tokens, const looked_up *w, size_t blocks, const lane_block *x, float *sums) {
    vec chains[2 * LANE_ROWS];
    ROLLED for (int p = 0; p < PARTS; p++) {
        reg tile[2 * LANE_ROWS];
        UNROLL for (int i = 0; i < tokens * LANE_ROWS; i++) tile[i] = splat(0);
        ROLLED for (size_t b = 0; b < blocks; b++)
            UNROLL for (int i = 0; i < tokens * LANE_ROWS; i++) {
                const lane_block *a = x + i % tokens * (SLAB / IQ_BLOCK) + b;
                const looked_up *row = w + i / tokens;
                words dot = LANE_BIAS ? load_words(a->starts + p * WIDTH) : (words){0};
                UNROLL for (int step = 0; step < 4; step++)
                    dot = dot_lanes(fast, load_words(row->codes[4 * b + step] + 4 * p * WIDTH),
                                    load_words(a->codes[step] + 4 * p * WIDTH), dot);
                reg scale = load(row->scales[b] + p * WIDTH) * load(a->scales + p * WIDTH);
                tile[i] = fused(to_floats(dot), scale, tile[i]);
            }
        UNROLL for (int i = 0; i < tokens * LANE_ROWS; i++)
            chains[i % tokens * LANE_ROWS + i / tokens].part[p] = tile[i];
    }
    UNROLL for (int t = 0; t < tokens; t++) add_sums(chains + t * LANE_ROWS, sums + t * LANE_ROWS);
}

INLINE void add_tokens(int fast, size_t tokens, const looked_up *w, size_t blocks, const lane_block *x, float *sums) {
    size_t t = 0;
    ROLLED for (; LANE_TOKENS == 2 && t + 2 <= tokens; t += 2)
        add_lanes(fast, 2, w, blocks, x + t * (SLAB / IQ_BLOCK), sums + t * LANE_ROWS);
    ROLLED for (; t < tokens; t++) add_lanes(fast, 1, w, blocks, x + t * (SLAB / IQ_BLOCK), sums + t * LANE_ROWS);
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
        looked_up w[LANE_ROWS];
        float sums[LANE_TOKEN_BLOCK * LANE_ROWS];
        memset(sums, 0, tokens * LANE_ROWS * sizeof(float));
        for (size_t slab = 0; slab * SLAB < m->columns; slab++) {
            size_t blocks = least(SLAB, m->columns - slab * SLAB) / IQ_BLOCK;
            ROLLED for (size_t r = 0; r < LANE_ROWS; r++) {
                const uint8_t *row = m->data + least(first + r * spread, m->rows - 1) * stride;
                look_up_slab(m->format, row + slab * slab_bytes, blocks, PREFETCH_BYTES / 2, LANE_BIAS, 1, w + r);
            }
            const lane_block *x = job->blocks + slab * tokens * (SLAB / IQ_BLOCK);
            if (has_fast_dots && job->fast) add_tokens(1, tokens, w, blocks, x, sums);
            else add_tokens(0, tokens, w, blocks, x, sums);
        }
        for (size_t r = 0; r < LANE_ROWS && first + r * spread < m->rows; r++)
            ROLLED for (size_t t = 0; t < tokens; t++)
                job->out[t * job->out_stride + first + r * spread] = sums[t * LANE_ROWS + r];
    }
}

FUNCTION int run_two_bit_matmul(context *c, const matrix *m, const float *x, size_t x_stride, size_t tokens, float *out,
                                size_t out_stride) {
    size_t slabs = ceil_div(m->columns, SLAB), floats = slabs * (SLAB / IQ_BLOCK) * sizeof(lane_block) / sizeof(float);
    for (size_t first = 0, n; first < tokens; first += n) {
        n = next_token_block(tokens - first, LANE_TOKEN_BLOCK);
        lane_block *room = (lane_block *)reserve(&c->packed, n * floats);
        if (!room) return 1;
        two_bit_job job = {m, x + first * x_stride, room, out + first * out_stride, x_stride, out_stride, n,
                           c->fast_dots};
        pool_run(&c->pool, quantize_lanes_task, &job, slabs * n, ANY, n * m->columns * 16);
        pool_run(&c->pool, two_bit_task, &job, ceil_div(m->rows, LANE_ROWS), ANY, n * m->rows * m->columns);
    }
    return 0;
}
