/* K3.1's index scores: for a token and a position, the sum over the heads of weight * max(0, query . key).
 *
 * Each head has a lane, so a product is one chain over the dimensions. The heads are then added from first to last. */

/* A unit is [run of positions, token], so that neighbours read the same keys. */
FUNCTION void index_task(const void *argument, size_t begin, size_t end, int worker) {
    const index_job *job = argument;
    float *products = part_for(job->own, worker), *queries = products + BLOCK_POSITIONS * LANE_HEADS;
    for (size_t unit = begin; unit < end; unit++) {
        size_t token = unit % job->tokens, from = unit / job->tokens * INDEX_RUN;
        size_t to = least(job->positions, from + INDEX_RUN);
        float *out = job->out + token * job->positions;
        memset(out + from, 0, (to - from) * sizeof(float));
        for (size_t first = 0; first < job->heads; first += LANE_HEADS) {
            size_t heads = least(LANE_HEADS, job->heads - first);
            const float *q = job->q + (token * job->heads + first) * job->dim;
            const float *weights = job->weights + token * job->heads + first;
            memset(queries, 0, job->dim * LANE_HEADS * sizeof(float));
            for (size_t h = 0; h < heads; h++)
                ROLLED for (size_t j = 0; j < job->dim; j++) queries[j * LANE_HEADS + h] = q[h * job->dim + j];
            for (size_t at = from; at < to; at += BLOCK_POSITIONS) {
                size_t count = least(BLOCK_POSITIONS, to - at);
                outer_product(job->keys + at * job->stride, count, job->stride, job->dim, 1, queries, NULL, products);
                ROLLED for (size_t i = 0; i < count * LANE_HEADS; i += WIDTH)
                    store(products + i, if_less(load(products + i), splat(0), splat(0), load(products + i)));
                for (size_t h = 0; h < heads; h++)
                    ROLLED for (size_t p = 0; p < count; p++) out[at + p] += weights[h] * products[p * LANE_HEADS + h];
            }
        }
    }
}

FUNCTION int run_index(context *c, index_job job) {
    job.own = reserve_each(c, (BLOCK_POSITIONS + job.dim) * LANE_HEADS);
    if (!job.own.memory) return 1;
    size_t units = ceil_div(job.positions, INDEX_RUN) * job.tokens;
    pool_run(&c->pool, index_task, &job, units, ANY, job.tokens * job.positions * job.heads * job.dim);
    return 0;
}
