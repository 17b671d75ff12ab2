/* The small operations. A unit is RUN floats of an elementwise one, and a row of the others. */

FUNCTION void situ_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const rows_job *job = argument;
    reg beta = splat(job->p), linear_beta = splat(job->q);
    end = least(end * RUN, job->n);
    ROLLED for (size_t j = begin * RUN; j < end; j += WIDTH) {
        reg gate = load_some(job->a + j, end - j), up = load_some(job->b + j, end - j);
        reg opened = beta * tanh_of(gate / beta) * sigmoid_of(gate);
        store_some(job->out + j, opened * (linear_beta * tanh_of(up / linear_beta)), end - j);
    }
}

FUNCTION void sigmoid_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const rows_job *job = argument;
    end = least(end * RUN, job->n);
    ROLLED for (size_t j = begin * RUN; j < end; j += WIDTH)
        store_some(job->out + j, sigmoid_of(load_some(job->a + j, end - j)), end - j);
}

FUNCTION void row_sum_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const rows_job *job = argument;
    for (size_t row = begin; row < end; row++) job->out[row] = plain_sum(job->a + row * job->n, job->n);
}

FUNCTION void softmax_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const rows_job *job = argument;
    for (size_t row = begin, n = job->n; row < end; row++) {
        const float *x = job->a + row * n;
        float *out = job->out + row * n, largest = -__builtin_inff();
        ROLLED for (size_t j = 0; j < n; j++) largest = largest < x[j] ? x[j] : largest;
        ROLLED for (size_t j = 0; j < n; j += WIDTH)
            store_some(out + j, exp_of(load_some(x + j, n - j) - splat(largest)), n - j);
        float total = plain_sum(out, n);
        ROLLED for (size_t j = 0; j < n; j++) out[j] /= total;
    }
}

FUNCTION void rms_norm_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const rows_job *job = argument;
    for (size_t row = begin, n = job->n; row < end; row++) {
        const float *x = job->a + row * n;
        reg scale = splat(1 / square_root(sum_of_squares(x, n) / n + job->p));
        ROLLED for (size_t j = 0; j < n; j += WIDTH)
            store_some(job->out + row * n + j, load_some(job->b + j, n - j) * (load_some(x + j, n - j) * scale), n - j);
    }
}

/* out[n] = the sum of weights[i] times the vector at i * stride, as one chain from the first to the last. */
FUNCTION void combine(const float *weights, const float *vectors, size_t stride, size_t terms, size_t n, float *out) {
    ROLLED for (size_t j = 0; j < n; j += WIDTH) {
        reg sum = splat(0);
        ROLLED for (size_t i = 0; i < terms; i++)
            sum = fused(splat(weights[i]), load_some(vectors + i * stride + j, n - j), sum);
        store_some(out + j, sum, n - j);
    }
}

FUNCTION void weighted_sum_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const rows_job *job = argument;
    for (size_t row = begin, n = job->n, terms = job->terms; row < end; row++)
        combine(job->a + row * terms, job->b + row * terms * n, n, terms, n, job->out + row * n);
}

/* A unit is RUN channels. */
FUNCTION void conv_task(const void *argument, size_t begin, size_t end, int worker) {
    const conv_job *job = argument;
    size_t channels = job->channels, width = job->width;
    float *taps = part_for(job->own, worker); /* [width, RUN] */
    for (size_t first = begin * RUN; first < end * RUN; first += RUN) {
        size_t n = least(RUN, channels - first);
        for (size_t tap = 0; tap < width; tap++)
            ROLLED for (size_t j = 0; j < n; j++) taps[tap * RUN + j] = job->weight[(first + j) * width + tap];
        for (size_t at = first; at < job->tokens * channels; at += channels)
            ROLLED for (size_t j = 0; j < n; j += WIDTH) {
                reg sum = splat(0);
                ROLLED for (size_t tap = 0; tap < width; tap++) {
                    reg x = load_some(job->x + at + tap * channels + j, n - j);
                    sum = fused(load_some(taps + tap * RUN + j, n - j), x, sum);
                }
                store_some(job->out + at + j, sum * sigmoid_of(sum), n - j);
            }
    }
}
