/* What the vision tower needs beside matmuls and norms: its two GELUs, and attention of every patch on every other.
 *
 * Attention runs as two matmuls with a query in each lane, so that no sum crosses lanes. The positions come in blocks
 * with a running softmax, as in attention.h. A query's bits thus depend on that query, the keys and the values alone. */

#define QUERY_TILES (QUERY_RUN / LANE_HEADS) /* which take turns at a block, so that it is fetched once for all */

/* x times (1 + tanh u) / 2, which is x sigmoid(2u), for u = sqrt(2 / pi) (x + 0.044715 x^3). */
FUNCTION void gelu_tanh_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const rows_job *job = argument;
    end = least(end * RUN, job->n);
    ROLLED for (size_t j = begin * RUN; j < end; j += WIDTH) {
        reg x = load_some(job->a + j, end - j);
        store_some(job->out + j, x * sigmoid_of(x * fused(x * x, splat(0.0713548163f), splat(1.59576912f))), end - j);
    }
}

/* x times the normal distribution function. Its tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7. */
FUNCTION void gelu_erf_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const rows_job *job = argument;
    end = least(end * RUN, job->n);
    ROLLED for (size_t j = begin * RUN; j < end; j += WIDTH) {
        reg x = load_some(job->a + j, end - j), zero = splat(0), one = splat(1);
        reg t = one / fused(if_less(x, zero, -x, x), splat(0.231641888f), one);
        reg series = fused(t, splat(1.061405429f), splat(-1.453152027f));
        series = fused(t, series, splat(1.421413741f));
        series = fused(t, series, splat(-0.284496736f));
        series = fused(t, series, splat(0.254829592f));
        reg tail = splat(0.5f) * t * series * exp_of(splat(-0.5f) * x * x);
        store_some(job->out + j, x * if_less(x, zero, tail, one - tail), end - j);
    }
}

/* Up to QUERY_RUN queries from `first` on. Each tile has its queries and its sums as [padded dim, LANE_HEADS]. */
FUNCTION void attend_queries(const full_attention_job *job, size_t first, float *own) {
    size_t count = least(QUERY_RUN, job->queries - first), tiles = ceil_div(count, LANE_HEADS), dim = job->dim;
    size_t tile_floats = round_up(dim, LANES) * LANE_HEADS;
    float *scores = own, *queries = scores + BLOCK_POSITIONS * LANE_HEADS, *sums = queries + QUERY_TILES * tile_floats;
    running_softmax s[QUERY_TILES];
    for (size_t i = 0; i < tiles * LANE_HEADS; i++) {
        size_t tile = i / LANE_HEADS, lane = i % LANE_HEADS;
        const float *q = job->q + (first + least(i, count - 1)) * dim;
        ROLLED for (size_t j = 0; j < dim; j++) queries[tile * tile_floats + j * LANE_HEADS + lane] = q[j];
        s[tile].largest[lane] = -__builtin_inff();
        s[tile].total[lane] = 0;
    }
    for (size_t at = 0; at < job->positions; at += BLOCK_POSITIONS) {
        size_t n = least(BLOCK_POSITIONS, job->positions - at);
        const float *keys = job->k + at * job->k_stride, *values = job->v + at * job->v_stride;
        for (size_t tile = 0; tile < tiles; tile++) {
            outer_product(keys, n, job->k_stride, dim, 1, queries + tile * tile_floats, NULL, scores);
            weigh_block(scores, n, job->scale, s + tile);
            outer_product(values, dim, 1, n, job->v_stride, scores, at ? s[tile].keep : NULL, sums + tile * tile_floats);
        }
    }
    for (size_t i = 0; i < count; i++) {
        size_t tile = i / LANE_HEADS, lane = i % LANE_HEADS;
        float *out = job->out + (first + i) * dim, total = s[tile].total[lane];
        ROLLED for (size_t j = 0; j < dim; j++) out[j] = sums[tile * tile_floats + j * LANE_HEADS + lane] / total;
    }
}

/* A unit is QUERY_RUN queries. */
FUNCTION void full_attention_task(const void *argument, size_t begin, size_t end, int worker) {
    const full_attention_job *job = argument;
    for (size_t unit = begin; unit < end; unit++) attend_queries(job, unit * QUERY_RUN, part_for(job->own, worker));
}

FUNCTION int run_full_attention(context *c, full_attention_job job) {
    job.own = reserve_each(c, BLOCK_POSITIONS * LANE_HEADS + 2 * round_up(job.dim, LANES) * QUERY_RUN);
    if (!job.own.memory) return 1;
    size_t cost = 2 * job.queries * job.positions * job.dim;
    pool_run(&c->pool, full_attention_task, &job, ceil_div(job.queries, QUERY_RUN), 1, cost);
    return 0;
}
