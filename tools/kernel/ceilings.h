/* What the machine can do at best, for the benchmark to divide by. */

#define BURN_REGS (PANEL_ROWS * 4)

/* The compiler must believe that a result is used. */
INLINE void consume(const reg *regs, int count) {
    float lanes[BURN_REGS * WIDTH];
    UNROLL for (int i = 0; i < count; i++) store(lanes + i * WIDTH, regs[i]);
    __asm__ volatile("" : : "r"(lanes) : "memory");
}

INLINE void read_streams(int streams, const uint8_t *data, size_t length, size_t ahead) {
    words seen[8];
    memset(seen, 0, sizeof seen);
    ROLLED for (const uint8_t *p = data; p < data + length; p += LINE)
        UNROLL for (int s = 0; s < streams; s++) {
            if (ahead) prefetch_near(p + s * length, ahead);
            UNROLL for (int i = 0; i < PARTS; i++) {
                words next;
                memcpy(&next, p + s * length + i * sizeof next, sizeof next);
                seen[s] ^= next;
            }
        }
    reg result[8];
    memcpy(result, seen, sizeof result);
    consume(result, streams);
}

/* A unit is READ_PAGE bytes. */
FUNCTION void read_memory_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)worker;
    const ceiling_job *job = argument;
    const uint8_t *data = job->data + begin * READ_PAGE;
    size_t size = (end - begin) * READ_PAGE;
    if (job->streams == 8) read_streams(8, data, size / 8, job->ahead);
    else if (job->streams == 4) read_streams(4, data, size / 4, job->ahead);
    else if (job->streams == 2) read_streams(2, data, size / 2, job->ahead);
    else read_streams(1, data, size, job->ahead);
}

/* A unit is BURN_STEPS FMAs on each of BURN_REGS registers. */
FUNCTION void burn_fma_task(const void *argument, size_t begin, size_t end, int worker) {
    (void)argument;
    reg sums[BURN_REGS], a = splat(1e-3f / (worker + 1)), b = splat(1e-3f / (worker + 2));
    UNROLL for (int i = 0; i < BURN_REGS; i++) sums[i] = splat((float)i);
    ROLLED for (size_t step = begin * BURN_STEPS; step < end * BURN_STEPS; step++)
        UNROLL for (int i = 0; i < BURN_REGS; i++) sums[i] = fused(a, b, sums[i]);
    consume(sums, BURN_REGS);
}
