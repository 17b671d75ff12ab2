/* x times the transpose of a matrix, by one of two routes that give the same bits.
 *
 * Direct, for a few tokens: weights are decoded into registers and used at once. Where that is much the faster route,
 * up to TWICE_TOKENS take it twice.
 * By panels, for more tokens or a ragged row: a slab of PANEL_ROWS rows is decoded into the L1 cache, and all tokens
 * pass over it, four at a time. The 2-bit formats' route for a few tokens is in two_bit_matmul.h.
 *
 * Chains are independent, so a narrow instruction set can take one reg of each vec at a time, and keep a tile as large
 * as a wide one's. For both routes the activations are packed as [tile, slab, part, step, token, WIDTH]. */

#define TILE_TOKENS 4
#define CHUNK_PANELS (96 / PANEL_ROWS) /* rows that share one fetch of a slab's activations into the L2 cache */
#define CHUNK_ROWS 24                  /* the same on the direct route, into the L1 cache */
#define TWICE_ROWS 24                  /* a multiple of every DIRECT_ROWS */
#define MOST_ROWS 4                    /* in a direct tile */
#define MOST_SUMS 24
#define PREFETCH_BYTES 2048
#define TILES_AHEAD 3 /* are fetched where tiles take turns, since one turn is over before memory has answered */
#define PART_FLOATS (SLAB / PARTS) /* of one token in a slab */
#define ROW_SCALES (SLAB / 16)     /* of a 2-bit row in a panel; they follow all the rows' weights */

/* The tokens of a direct tile, or 0 for panels. In the rarer formats five and seven run as six and eight, which keeps
 * the build short. */
INLINE size_t direct_tokens(const matmul_job *job) {
    int format = job->weights->format;
    if (job->tokens > DIRECT_TOKENS || job->weights->columns % GROUP || is_two_bit(format)) return 0;
    return job->tokens <= 4 || format == INT8 || format == MXFP4 ? job->tokens : round_up(job->tokens, 2);
}

/* A unit is a token. */
FUNCTION void pack_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const matmul_job *job = argument;
    size_t columns = job->weights->columns, direct = direct_tokens(job);
    for (size_t token = begin; token < end; token++) {
        const float *x = job->x + least(token, job->tokens - 1) * job->x_stride;
        size_t first = direct ? 0 : token - token % TILE_TOKENS;
        size_t tokens = direct ? direct : least(TILE_TOKENS, job->tokens - first);
        for (size_t slab = 0; slab < columns; slab += SLAB) {
            float *base = job->packed + first * round_up(columns, SLAB) + slab * tokens + (token - first) * WIDTH;
            placement to = {base, tokens * WIDTH, PART_FLOATS * tokens};
            pack_row(job->weights->format, x + slab, least(SLAB, columns - slab), to);
        }
    }
}

/* One group of every row, for `parts` parts from `first` on, into chains[row * tokens + token]. */
INLINE void direct_group(int format, int rows, int tokens, int first, int parts, const opened *g, const float *x,
                         vec *chains) {
    UNROLL for (int step = 0; step < 4; step += 2)
        UNROLL for (int n = 0; n < parts; n++)
            UNROLL for (int half = 0; half < 2; half++) { /* reg by reg, which keeps the fewest alive */
                int p = first + n, i = step + half;
                reg w[MOST_ROWS];
                UNROLL for (int r = 0; r < MOST_ROWS; r++)
                    if (r < rows) w[r] = decode_reg(format, g + r, i, p);
                UNROLL for (int t = 0; t < tokens; t++) {
                    reg a = load(x + p * PART_FLOATS * tokens + (i * tokens + t) * WIDTH);
                    UNROLL for (int r = 0; r < rows; r++)
                        chains[r * tokens + t].part[p] = fused(w[r], a, chains[r * tokens + t].part[p]);
                }
            }
}

/* Takes some parts of a tile's chains through a slab. The last parts fold them into `sums`, and `kept` holds the
 * others until then. */
INLINE void direct_sweep(int format, int rows, int tokens, int first, const matrix *m, const stored_row *row, sweep s,
                         vec *kept, float *sums) {
    int parts = DIRECT_PARTS(tokens), count = (rows * tokens + 3) / 4 * 4;
    vec chains[MOST_SUMS];
    clear(chains, count);
    ptrdiff_t scales_ahead = format == MXFP4 ? 4 * LINE : row_bytes(format, m->columns);
    UNROLL for (int r = 0; r < rows; r++)
        if (!first && format != BF16) prefetch_near(from_group(format, row[r], s.group).scales, scales_ahead);
    ROLLED for (size_t group = s.group; group < s.end; group++, s.x += 4 * tokens * WIDTH) {
        opened g[MOST_ROWS];
        UNROLL for (int r = 0; r < rows; r++) {
            open_group(format, m, row[r], group, g + r);
            UNROLL for (size_t line = 0; line < code_bytes(format, GROUP); line += LINE)
                if (!first) prefetch_near(g[r].at.codes, s.ahead + line);
        }
        direct_group(format, rows, tokens, first, parts, g, s.x, chains);
    }
    UNROLL for (int i = 0; i < count; i++)
        UNROLL for (int p = 0; p < PARTS; p++) {
            if (first + parts < PARTS && p >= first && p < first + parts) kept[i].part[p] = chains[i].part[p];
            if (first + parts == PARTS && p < first) chains[i].part[p] = kept[i].part[p];
        }
    UNROLL for (int i = 0; i < count; i += 4)
        if (first + parts == PARTS) add_sums(chains + i, sums + i);
}

/* A unit is a tile. The rows of a tile lie far apart, so that each continues a stream through memory. Beyond
 * STREAM_TOKENS, the tiles of a chunk take turns at each slab, so that its activations come from the L1 cache. */
INLINE void direct_tiles(int format, int rows, int tokens, const matmul_job *job, size_t begin, size_t end) {
    const matrix *m = job->weights;
    size_t spread = end - begin, groups = m->columns / GROUP;
    ptrdiff_t stride = row_bytes(format, m->columns), group_bytes = code_bytes(format, GROUP);
    size_t most_tiles = tokens <= STREAM_TOKENS ? 1 : CHUNK_ROWS / rows;
    for (size_t chunk = 0; chunk < spread; chunk += most_tiles) {
        size_t tiles = most_tiles == 1 ? 1 : least(most_tiles, spread - chunk);
        stored_row row[CHUNK_ROWS];
        vec kept[CHUNK_ROWS][8]; /* a tile that goes part by part is one row */
        float sums[CHUNK_ROWS][MOST_SUMS];
        for (size_t tile = 0; tile < tiles; tile++) {
            size_t first = begin * rows + chunk + tile;
            UNROLL for (int r = 0; r < rows; r++)
                row[tile * rows + r] = row_at(format, m, least(first + r * spread, m->rows - 1), 0);
            memset(sums[tile], 0, round_up(rows * tokens, 4) * sizeof(float));
        }
        ROLLED for (size_t group = 0; group < groups; group += SLAB / GROUP) {
            const float *x = job->packed + group * GROUP * tokens;
            sweep s = {group, least(groups, group + SLAB / GROUP), PREFETCH_BYTES, x};
            ptrdiff_t to_next_slab = s.end < groups ? SLAB / GROUP * group_bytes - (ptrdiff_t)(tiles - 1) * stride
                                                    : stride - (ptrdiff_t)group * group_bytes;
            UNROLL for (int part = 0; part < PARTS; part++)
                for (size_t tile = 0; part % DIRECT_PARTS(tokens) == 0 && tile < tiles; tile++) {
                    if (tokens > STREAM_TOKENS)
                        s.ahead = (tile + TILES_AHEAD < tiles ? stride : to_next_slab) + (TILES_AHEAD - 1) * stride;
                    direct_sweep(format, rows, tokens, part, m, row + tile * rows, s, kept[tile], sums[tile]);
                }
        }
        for (size_t tile = 0; tile < tiles; tile++)
            UNROLL for (int r = 0; r < rows; r++) {
                size_t index = begin * rows + r * spread + chunk + tile;
                if (index >= m->rows) continue;
                UNROLL for (int t = 0; t < tokens; t++)
                    if (t < 4 || t < (int)job->tokens) job->out[t * job->out_stride + index] = sums[tile][r * tokens + t];
            }
    }
}

/* A task for each format and count of tokens. */
#define DIRECT_TASK(format, tokens)                                                                                \
    FUNCTION void ISA(direct_##format##_##tokens)(const void *job, size_t begin, size_t end, int worker) {         \
        (void)worker;                                                                                              \
        if (tokens <= DIRECT_TOKENS) direct_tiles(format, DIRECT_ROWS(format, tokens), tokens, job, begin, end);   \
    }
#define DIRECT_ENTRY(format, tokens) [format][tokens] = ISA(direct_##format##_##tokens),
#define EACH_DIRECT(X)                                                                                             \
    EACH_FORMAT(X, 1) EACH_FORMAT(X, 2) EACH_FORMAT(X, 3) EACH_FORMAT(X, 4) EACH_FORMAT(X, 6) EACH_FORMAT(X, 8)    \
    X(INT8, 5) X(INT8, 7) X(MXFP4, 5) X(MXFP4, 7)

EACH_DIRECT(DIRECT_TASK)
static task *const ISA(direct_tasks)[FORMATS][9] = {EACH_DIRECT(DIRECT_ENTRY)};

/* panel [part, step, row, WIDTH] times x [part, step, token, WIDTH], added to sums [row, TILE_TOKENS].
 * In a 2-bit format, each 16 steps are summed apart and then scaled. */
INLINE void panel_tile(int tokens, int two_bit, const float *panel, const float *x, size_t steps, float *sums) {
    vec chains[PANEL_ROWS][TILE_TOKENS];
    int run = tokens == TILE_TOKENS ? 4 : 1;
    UNROLL for (int r = 0; r < PANEL_ROWS; r++) clear(chains[r], two_bit ? TILE_TOKENS : 0);
    ROLLED for (int p = 0; p < PARTS; p++) {
        reg tile[PANEL_ROWS][TILE_TOKENS];
        UNROLL for (int i = 0; i < PANEL_ROWS * TILE_TOKENS; i++) tile[i / TILE_TOKENS][i % TILE_TOKENS] = splat(0);
        const float *w = panel + p * PART_FLOATS * PANEL_ROWS, *a = x + p * PART_FLOATS * tokens;
        ROLLED for (size_t step = 0; step < steps; step += run) {
            UNROLL for (int i = 0; i < run; i++, w += PANEL_ROWS * WIDTH, a += tokens * WIDTH) {
                UNROLL for (int t = 0; t < tokens; t++)
                    UNROLL for (int r = 0; r < PANEL_ROWS; r++)
                        tile[r][t] = fused(load(w + r * WIDTH), load(a + t * WIDTH), tile[r][t]);
            }
            if (!two_bit || (step + run) % 16) continue;
            const float *scales = panel + PANEL_ROWS * SLAB + step / 16 * LANES + p * WIDTH;
            UNROLL for (int r = 0; r < PANEL_ROWS; r++)
                UNROLL for (int t = 0; t < tokens; t++) {
                    chains[r][t].part[p] = fused(tile[r][t], load(scales + r * ROW_SCALES), chains[r][t].part[p]);
                    tile[r][t] = splat(0);
                }
        }
        UNROLL for (int r = 0; r < PANEL_ROWS; r++)
            UNROLL for (int t = 0; t < TILE_TOKENS; t++)
                if (!two_bit) chains[r][t].part[p] = tile[r][t];
    }
    UNROLL for (int r = 0; r < PANEL_ROWS; r++) add_sums(chains[r], sums + r * TILE_TOKENS);
}

INLINE void panel_tile_as(int two_bit, size_t tokens, const float *panel, const float *x, size_t steps, float *sums) {
    switch (tokens) {
        CASE(1, panel_tile, two_bit, panel, x, steps, sums)
        CASE(2, panel_tile, two_bit, panel, x, steps, sums)
        CASE(3, panel_tile, two_bit, panel, x, steps, sums)
        CASE(4, panel_tile, two_bit, panel, x, steps, sums)
    }
}

FUNCTION void panel_tile_of(size_t tokens, const float *panel, const float *x, size_t steps, float *sums) {
    panel_tile_as(0, tokens, panel, x, steps, sums);
}

FUNCTION void two_bit_tile_of(size_t tokens, const float *panel, const float *x, size_t steps, float *sums) {
    panel_tile_as(1, tokens, panel, x, steps, sums);
}

/* A slab's whole groups, with the panel's strides as constants. */
INLINE void decode_panel_as(int format, const matrix *m, size_t first, size_t slab, size_t groups, float *panel) {
    ROLLED for (size_t r = 0; r < PANEL_ROWS; r++) {
        placement to = {panel + r * WIDTH, PANEL_ROWS * WIDTH, PART_FLOATS * PANEL_ROWS};
        stored_row row = row_at(format, m, least(first + r, m->rows - 1), slab);
        float *scales = panel + PANEL_ROWS * SLAB + r * ROW_SCALES;
        if (is_two_bit(format)) decode_blocks(format, row.codes, groups * GROUP / IQ_BLOCK, to, scales);
        else decode_groups(format, m, row, groups, to);
    }
}

FUNCTION void decode_panel(const matrix *m, size_t first, size_t slab, size_t columns, float *panel) {
    size_t groups = columns / GROUP;
    switch (m->format) {
        EACH_FORMAT(CASE, decode_panel_as, m, first, slab, groups, panel)
        EACH_TWO_BIT_FORMAT(CASE, decode_panel_as, m, first, slab, groups, panel)
    }
    for (size_t r = 0; columns % GROUP && r < PANEL_ROWS; r++) {
        placement to = {panel + (4 * groups * PANEL_ROWS + r) * WIDTH, PANEL_ROWS * WIDTH, PART_FLOATS * PANEL_ROWS};
        decode_row(m, least(first + r, m->rows - 1), slab + groups * GROUP, columns % GROUP, to);
    }
}

/* A unit is a panel; at most CHUNK_PANELS at a time. */
FUNCTION void panel_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const matmul_job *job = argument;
    const matrix *m = job->weights;
    size_t first = begin * PANEL_ROWS, rows = (end - begin) * PANEL_ROWS;
    size_t padded = round_up(m->columns, SLAB), tiles = ceil_div(job->tokens, TILE_TOKENS);
    size_t stride = row_bytes(m->format, m->columns), scales = scale_stride(m->format, m->columns);
    size_t slab_bytes = code_bytes(m->format, SLAB);
    float panel[PANEL_ROWS * (SLAB + ROW_SCALES)] ALIGNED;
    float sums[CHUNK_PANELS * PANEL_ROWS * PANEL_TOKENS] ALIGNED; /* [tile, row, token] */
    memset(sums, 0, tiles * rows * TILE_TOKENS * sizeof(float));
    for (size_t slab = 0; slab < m->columns; slab += SLAB) {
        size_t columns = least(SLAB, m->columns - slab), steps = round_up(columns, GROUP) / LANES;
        for (size_t row = 0; row < rows; row += PANEL_ROWS) {
            decode_panel(m, first + row, slab, columns, panel);
            int wraps = row + PANEL_ROWS == rows && slab + SLAB < m->columns;
            stored_row next = wraps ? row_at(m->format, m, first, slab + SLAB)
                                    : row_at(m->format, m, first + row + PANEL_ROWS, slab);
            for (size_t tile = 0, asked = 0; tile < tiles; tile++) {
                for (; asked * tiles < (tile + 1) * PANEL_ROWS; asked++) { /* spread over the tiles */
                    ROLLED for (size_t at = 0; at < slab_bytes; at += 4 * LINE)
                        UNROLL for (int i = 0; i < 4; i++) prefetch_far(next.codes, asked * stride + at + i * LINE);
                    prefetch_far(next.codes, asked * stride + slab_bytes - 1);
                    prefetch_far(next.scales, asked * scales + SLAB / GROUP);
                }
                size_t token = tile * TILE_TOKENS, tokens = least(TILE_TOKENS, job->tokens - token);
                const float *x = job->packed + token * padded + slab * tokens;
                float *to = sums + (tile * rows + row) * TILE_TOKENS;
                (is_two_bit(m->format) ? two_bit_tile_of : panel_tile_of)(tokens, panel, x, steps, to);
            }
        }
    }
    for (size_t token = 0, real_rows = least(rows, m->rows - first); token < job->tokens; token++) {
        const float *from = sums + token / TILE_TOKENS * rows * TILE_TOKENS + token % TILE_TOKENS;
        float *to = job->out + token * job->out_stride + first;
        ROLLED for (size_t row = 0; row < real_rows; row++) to[row] = from[row * TILE_TOKENS];
    }
}

/* A unit is TWICE_ROWS rows, which two direct jobs multiply in turn. The second finds them in the L2 cache. */
FUNCTION void twice_task(const void *argument, size_t begin, size_t end, int worker) {
    const matmul_job *jobs = argument;
    for (const matmul_job *job = jobs; job < jobs + 2; job++) {
        int format = job->weights->format;
        size_t tokens = direct_tokens(job), tiles = TWICE_ROWS / DIRECT_ROWS(format, tokens);
        ISA(direct_tasks)[format][tokens](job, begin * tiles, end * tiles, worker);
    }
}

/* At most PANEL_TOKENS tokens. With no pool, on this thread. */
FUNCTION void multiply_block(pool *p, const matmul_job *job) {
    const matrix *m = job->weights;
    size_t floats = job->tokens * m->columns, cost = m->rows * floats, direct = direct_tokens(job);
    if (direct) {
        pool_run(p, pack_task, job, direct, ANY, floats * 4);
        size_t tiles = ceil_div(m->rows, DIRECT_ROWS(m->format, direct));
        pool_run(p, ISA(direct_tasks)[m->format][direct], job, tiles, ANY, cost);
    } else if (job->tokens <= TWICE_TOKENS && m->columns % GROUP == 0 && !is_two_bit(m->format)) {
        matmul_job jobs[2] = {*job, *job};
        jobs[0].tokens = DIRECT_TOKENS;
        jobs[1].tokens -= DIRECT_TOKENS;
        jobs[1].x += DIRECT_TOKENS * job->x_stride;
        jobs[1].out += DIRECT_TOKENS * job->out_stride;
        jobs[1].packed += packed_floats(DIRECT_TOKENS, m->columns);
        for (int i = 0; i < 2; i++) pool_run(p, pack_task, jobs + i, direct_tokens(jobs + i), ANY, floats * 2);
        pool_run(p, twice_task, jobs, ceil_div(m->rows, TWICE_ROWS), 1, cost);
    } else {
        pool_run(p, pack_task, job, job->tokens, ANY, floats * 4);
        pool_run(p, panel_task, job, ceil_div(m->rows, PANEL_ROWS), CHUNK_PANELS, cost);
    }
}

FUNCTION int run_matmul(context *c, const matrix *m, const float *x, size_t x_stride, size_t tokens, float *out,
                        size_t out_stride) {
    for (size_t first = 0, n; first < tokens; first += n) {
        n = next_token_block(tokens - first, PANEL_TOKENS);
        float *packed = reserve(&c->packed, packed_floats(n, m->columns));
        if (!packed) return 1;
        matmul_job job = {m, x + first * x_stride, packed, out + first * out_stride, x_stride, out_stride, n};
        multiply_block(&c->pool, &job);
    }
    return 0;
}
