/* x times the transpose of a matrix, by one of two routes that give the same bits.
 *
 * Direct, for a few tokens: weights are decoded into registers and used at once. The activations are packed as
 * [step, token, 16].
 *
 * By panels, for more tokens or a ragged row: a slab of PANEL_ROWS rows is decoded into the L1 cache, and all tokens
 * pass over it, four at a time. Chains are independent, so a narrow instruction set takes one reg of each vec at a
 * time and keeps a tile as large as a wide one's. The activations are packed as [tile, slab, part, step, token, WIDTH].
 */

#define TILE_TOKENS 4
#define CHUNK_PANELS (96 / PANEL_ROWS) /* rows that share one fetch of a slab's activations into the L2 cache */
#define MOST_ROWS 4                    /* in a direct tile */
#define MOST_SUMS 24
#define PREFETCH_BYTES 2048

INLINE int goes_direct(const matmul_job *job) {
    return job->tokens <= DIRECT_TOKENS && job->weights->columns % GROUP == 0;
}

/* A unit is a token. */
FUNCTION void pack_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const matmul_job *job = argument;
    size_t columns = job->weights->columns, padded = round_up(columns, GROUP);
    for (size_t token = begin; token < end; token++) {
        const float *x = job->x + token * job->x_stride;
        if (goes_direct(job)) {
            placement to = {job->packed + token * LANES, job->tokens * LANES, WIDTH};
            pack_row(job->weights->format, x, columns, to);
            continue;
        }
        size_t first = token - token % TILE_TOKENS, tokens = least(TILE_TOKENS, job->tokens - first);
        for (size_t slab = 0; slab < columns; slab += SLAB) {
            float *base = job->packed + first * padded + slab * tokens + (token - first) * WIDTH;
            placement to = {base, tokens * WIDTH, least(SLAB, padded - slab) / PARTS * tokens};
            pack_row(job->weights->format, x + slab, least(SLAB, columns - slab), to);
        }
    }
}

INLINE void direct_products(int rows, int tokens, const reg *w, const float *x, int p, vec *chains) {
    UNROLL for (int t = 0; t < tokens; t++) {
        reg a = load(x + t * LANES + p * WIDTH);
        UNROLL for (int r = 0; r < rows; r++)
            chains[r * tokens + t].part[p] = fused(w[r], a, chains[r * tokens + t].part[p]);
    }
}

/* One group of every row, into chains[row * tokens + token]. */
INLINE void direct_group(int format, int rows, int tokens, const matrix *m, const stored_row *row, size_t group,
                         const float *x, vec *chains) {
    opened g[MOST_ROWS];
    UNROLL for (int r = 0; r < MOST_ROWS; r++) {
        if (r >= rows) continue;
        open_group(format, m, row[r], group, g + r);
        prefetch_near(g[r].at.codes, PREFETCH_BYTES);
        if (code_bytes(format, GROUP) > LINE) prefetch_near(g[r].at.codes, PREFETCH_BYTES + LINE);
    }
    UNROLL for (int step = 0; step < 4; step += 2) {
        vec pair[2];
        if (rows == 1) decode_pair(format, g, step, pair);
        UNROLL for (int p = 0; p < PARTS; p++)
            UNROLL for (int i = 0; i < 2; i++) { /* several rows go reg by reg, which keeps the fewest alive */
                reg w[MOST_ROWS];
                UNROLL for (int r = 0; r < MOST_ROWS; r++)
                    if (r < rows) w[r] = rows == 1 ? pair[i].part[p] : decode_reg(format, g + r, step + i, p);
                direct_products(rows, tokens, w, x + (step + i) * tokens * LANES, p, chains);
            }
    }
}

/* A unit is DIRECT_ROWS rows. The rows of a tile lie far apart, so that each continues a stream through memory. */
INLINE void direct_tiles(int format, int rows, int tokens, const matmul_job *job, size_t begin, size_t end) {
    const matrix *m = job->weights;
    size_t groups = m->columns / GROUP;
    for (size_t tile = 0; tile < end - begin; tile++) {
        size_t index[MOST_ROWS];
        stored_row row[MOST_ROWS];
        UNROLL for (int r = 0; r < rows; r++) {
            index[r] = begin * rows + r * (end - begin) + tile;
            row[r] = row_at(format, m, least(index[r], m->rows - 1), 0);
        }
        float sums[MOST_SUMS] = {0};
        for (size_t group = 0; group < groups;) {
            vec chains[MOST_SUMS];
            clear(chains, (rows * tokens + 3) / 4 * 4);
            if (format != BF16) {
                UNROLL for (int r = 0; r < rows; r++)
                    prefetch_near(row[r].scales + group * scale_bytes(format, GROUP), scale_stride(format, m->columns) + LINE);
            }
            size_t slab_end = least(groups, group + SLAB / GROUP);
            ROLLED for (; group < slab_end; group++)
                direct_group(format, rows, tokens, m, row, group, job->packed + group * GROUP * tokens, chains);
            UNROLL for (int i = 0; i < rows * tokens; i += 4) add_sums(chains + i, sums + i);
        }
        for (int r = 0; r < rows && index[r] < m->rows; r++)
            for (int t = 0; t < tokens; t++) job->out[t * job->out_stride + index[r]] = sums[r * tokens + t];
    }
}

/* A task for each format and count of tokens. */
#define DIRECT_TASK(format, tokens)                                                                                \
    FUNCTION void ISA(direct_##format##_##tokens)(const void *job, size_t begin, size_t end, int worker) {         \
        (void)worker;                                                                                              \
        if (tokens <= DIRECT_TOKENS) direct_tiles(format, DIRECT_ROWS(format, tokens), tokens, job, begin, end);   \
    }
#define DIRECT_ENTRY(format, tokens) [format][tokens] = ISA(direct_##format##_##tokens),
#define FOUR_COUNTS(X, a, b, c, d) EACH_FORMAT(X, a) EACH_FORMAT(X, b) EACH_FORMAT(X, c) EACH_FORMAT(X, d)
#define EACH_DIRECT(X) FOUR_COUNTS(X, 1, 2, 3, 4) FOUR_COUNTS(X, 5, 6, 7, 8)

EACH_DIRECT(DIRECT_TASK)
static task *const ISA(direct_tasks)[FORMATS][9] = {EACH_DIRECT(DIRECT_ENTRY)};

/* panel [part, step, row, WIDTH] times x [part, step, token, WIDTH], added to sums [row, TILE_TOKENS]. */
INLINE void panel_tile(int tokens, const float *panel, const float *x, size_t steps, float *sums) {
    vec chains[PANEL_ROWS][TILE_TOKENS];
    ROLLED for (int p = 0; p < PARTS; p++) {
        reg tile[PANEL_ROWS][TILE_TOKENS];
        UNROLL for (int i = 0; i < PANEL_ROWS * TILE_TOKENS; i++) tile[i / TILE_TOKENS][i % TILE_TOKENS] = splat(0);
        ROLLED for (size_t step = 0; step < steps; step++, panel += PANEL_ROWS * WIDTH, x += tokens * WIDTH)
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int r = 0; r < PANEL_ROWS; r++)
                    tile[r][t] = fused(load(panel + r * WIDTH), load(x + t * WIDTH), tile[r][t]);
        UNROLL for (int r = 0; r < PANEL_ROWS; r++)
            UNROLL for (int t = 0; t < TILE_TOKENS; t++) chains[r][t].part[p] = tile[r][t];
    }
    UNROLL for (int r = 0; r < PANEL_ROWS; r++) add_sums(chains[r], sums + r * TILE_TOKENS);
}

FUNCTION void panel_tile_of(size_t tokens, const float *panel, const float *x, size_t steps, float *sums) {
    if (tokens == 4) panel_tile(4, panel, x, steps, sums);
    else if (tokens == 3) panel_tile(3, panel, x, steps, sums);
    else if (tokens == 2) panel_tile(2, panel, x, steps, sums);
    else panel_tile(1, panel, x, steps, sums);
}

/* A unit is a panel; at most CHUNK_PANELS at a time. */
FUNCTION void panel_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const matmul_job *job = argument;
    const matrix *m = job->weights;
    size_t first = begin * PANEL_ROWS, rows = (end - begin) * PANEL_ROWS, last = m->rows - 1;
    size_t padded = round_up(m->columns, GROUP), tiles = ceil_div(job->tokens, TILE_TOKENS);
    float panel[PANEL_ROWS * SLAB] ALIGNED;
    float sums[CHUNK_PANELS * PANEL_ROWS * TOKEN_BLOCK] ALIGNED; /* [tile, row, token] */
    memset(sums, 0, tiles * rows * TILE_TOKENS * sizeof(float));
    for (size_t slab = 0; slab < m->columns; slab += SLAB) {
        size_t columns = least(SLAB, m->columns - slab), steps = round_up(columns, GROUP) / LANES;
        for (size_t row = 0; row < rows; row += PANEL_ROWS) {
            for (size_t r = 0; r < PANEL_ROWS; r++) {
                placement to = {panel + r * WIDTH, PANEL_ROWS * WIDTH, steps * PANEL_ROWS * WIDTH};
                decode_row(m, least(first + row + r, last), slab, columns, to);
            }
            size_t next_row = (row + PANEL_ROWS) % rows, next_slab = next_row ? slab : slab + SLAB;
            size_t next_columns = next_slab < m->columns ? least(SLAB, m->columns - next_slab) : 0;
            for (size_t tile = 0, asked = 0; tile < tiles; tile++) {
                for (; next_columns && asked * tiles < (tile + 1) * PANEL_ROWS; asked++) /* spread over the tiles */
                    prefetch_row(m, least(first + next_row + asked, last), next_slab, next_columns);
                size_t token = tile * TILE_TOKENS, tokens = least(TILE_TOKENS, job->tokens - token);
                const float *x = job->packed + token * padded + slab * tokens;
                panel_tile_of(tokens, panel, x, steps, sums + (tile * rows + row) * TILE_TOKENS);
            }
        }
    }
    for (size_t token = 0, real_rows = least(rows, m->rows - first); token < job->tokens; token++) {
        const float *from = sums + token / TILE_TOKENS * rows * TILE_TOKENS + token % TILE_TOKENS;
        float *to = job->out + token * job->out_stride + first;
        ROLLED for (size_t row = 0; row < real_rows; row++) to[row] = from[row * TILE_TOKENS];
    }
}

/* At most TOKEN_BLOCK tokens. With no pool, on this thread. */
FUNCTION void multiply_block(pool *p, const matmul_job *job) {
    size_t rows = job->weights->rows, floats = job->tokens * job->weights->columns;
    pool_run(p, pack_task, job, job->tokens, ANY, floats * 4);
    if (goes_direct(job)) {
        int format = job->weights->format;
        size_t tiles = ceil_div(rows, DIRECT_ROWS(format, job->tokens));
        pool_run(p, ISA(direct_tasks)[format][job->tokens], job, tiles, ANY, rows * floats);
    } else {
        pool_run(p, panel_task, job, ceil_div(rows, PANEL_ROWS), CHUNK_PANELS, rows * floats);
    }
}

FUNCTION int run_matmul(context *c, const matrix *m, const float *x, size_t x_stride, size_t tokens, float *out,
                        size_t out_stride) {
    for (size_t first = 0, n; first < tokens; first += n) {
        n = next_token_block(tokens - first);
        float *packed = reserve(&c->packed, n * round_up(m->columns, GROUP));
        if (!packed) return 1;
        matmul_job job = {m, x + first * x_stride, packed, out + first * out_stride, x_stride, out_stride, n};
        multiply_block(&c->pool, &job);
    }
    return 0;
}
