/* The KDA recurrence. A unit is a head, whose state stays in the cache from token to token.
 * Vectors and the state's rows are padded with zeros to `n`, a multiple of 16. */

typedef struct {
    float *q, *k, *v, *decay, *out;
    float beta;
} kda_token;

FUNCTION void unit_length(const float *x, size_t dim, size_t n, float factor, float *to) {
    reg scale = splat(factor / square_root(sum_of_squares(x, dim) + 1e-6f));
    ROLLED for (size_t j = 0; j < dim; j += WIDTH) store(to + j, load_some(x + j, dim - j) * scale);
    memset(to + dim, 0, (n - dim) * sizeof(float));
}

FUNCTION void prepare_token(const kda_job *job, size_t token, size_t head, size_t n, kda_token *to) {
    size_t dim = job->dim, at = (token * job->heads + head) * dim;
    unit_length(job->q + at, dim, n, 1 / square_root((float)dim), to->q);
    unit_length(job->k + at, dim, n, 1, to->k);
    reg rate = splat(exp_of_one(job->a_log[head]));
    ROLLED for (size_t j = 0; j < dim; j += WIDTH) {
        reg g = load_some(job->g + at + j, dim - j) + load_some(job->dt_bias + head * dim + j, dim - j);
        store(to->decay + j, exp_of(splat(job->lower_bound) * sigmoid_of(rate * g)));
    }
    memset(to->decay + dim, 0, (n - dim) * sizeof(float));
    memcpy(to->v, job->v + at, dim * sizeof(float));
    memset(to->v + dim, 0, (n - dim) * sizeof(float));
    memset(to->out, 0, n * sizeof(float));
    to->beta = 1 / (1 + exp_of_one(-job->beta[token * job->heads + head]));
}

/* Four rows: S = S decay, then S += beta (v - S k) k, then out = S q. `from` may be `to`. */
FUNCTION void advance_rows(const kda_token *token, size_t row, size_t n, const float *from, float *to) {
    const float *q = token->q, *k = token->k, *decay = token->decay;
    vec chains[4];
    float recalled[4] = {0};
    clear(chains, 4);
    ROLLED for (size_t j = 0; j < n; j += LANES)
        UNROLL for (int r = 0; r < 4; r++) {
            prefetch_near(from + r * n + j, 8 * n * sizeof(float));
            prefetch_near(to + r * n + j, 8 * n * sizeof(float));
            UNROLL for (int p = 0; p < PARTS; p++) {
                size_t at = j + p * WIDTH;
                chains[r].part[p] = fused(load(from + r * n + at) * load(decay + at), load(k + at), chains[r].part[p]);
            }
        }
    add_sums(chains, recalled);
    reg change[4];
    UNROLL for (int r = 0; r < 4; r++) change[r] = splat(token->beta * (token->v[row + r] - recalled[r]));
    clear(chains, 4);
    ROLLED for (size_t j = 0; j < n; j += LANES)
        UNROLL for (int p = 0; p < PARTS; p++) {
            size_t at = j + p * WIDTH;
            reg query = load(q + at), key = load(k + at), kept = load(decay + at);
            UNROLL for (int r = 0; r < 4; r++) {
                reg updated = fused(change[r], key, load(from + r * n + at) * kept);
                store(to + r * n + at, updated);
                chains[r].part[p] = fused(updated, query, chains[r].part[p]);
            }
        }
    add_sums(chains, token->out + row);
}

FUNCTION void kda_task(const void *argument, size_t begin, size_t end, int worker) {
    const kda_job *job = argument;
    size_t dim = job->dim, n = round_up(dim, LANES), row_size = dim * sizeof(float);
    float *own = part_for(job->own, worker), *padded = own + KDA_VECTORS * n;
    kda_token token = {own, own + n, own + 2 * n, own + 3 * n, own + 4 * n, 0};
    for (size_t head = begin; head < end; head++) {
        const float *from = job->state + head * dim * dim;
        float *result = job->new_state + head * dim * dim, *to = result;
        if (n != dim || !job->tokens) {
            memset(padded, 0, n * n * sizeof(float));
            for (size_t row = 0; row < dim; row++) memcpy(padded + row * n, from + row * dim, row_size);
            from = to = padded;
        }
        for (size_t t = 0; t < job->tokens; t++, from = to) {
            prepare_token(job, t, head, n, &token);
            for (size_t row = 0; row < dim; row += 4) advance_rows(&token, row, n, from + row * n, to + row * n);
            memcpy(job->out + (t * job->heads + head) * dim, token.out, row_size);
        }
        for (size_t row = 0; to == padded && row < dim; row++) memcpy(result + row * dim, padded + row * n, row_size);
    }
}
