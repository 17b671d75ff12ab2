/* One token's integer dot products on x86, where transposing wide registers would cost more than multiplying them.
 * Each row is multiplied as it lies, and only the sums are transposed. They are exact, so the result is the same. */

#define RUNS (WIDTH / 4) /* of 16 bytes in a register */

/* The activations that go with a register of a row. `field` is their codes or their signs, and `half` picks those
 * for the low nibbles or the high ones. */
INLINE words row_activations(int format, const quantized *x, size_t field, int half) {
    const uint8_t *runs[RUNS];
    UNROLL for (int run = 0; run < RUNS; run++)
        runs[run] = format == INT8 ? (const uint8_t *)(x + run / 2) + field + 16 * (run % 2)
                                   : (const uint8_t *)(x + run) + field + 16 * half;
    return join_runs(runs);
}

INLINE words row_products(int format, int fast, words w, words first, words second) {
    words low = nibble_integers(format, fast, w, 0), high = nibble_integers(format, fast, w, 1);
#if WIDTH == 16
    if (fast && format == INT8) return dot_of_lanes((words){0}, w ^ 0x80808080, first);
    if (fast) return dot_of_lanes(dot_of_lanes((words){0}, low, first), high, second);
#endif
    if (format == INT8) return widen_halves(pair_products(first, w ^ second));
    low = pair_products(low, first), high = pair_products(high, second);
    return format == MXFP4 ? widen_halves(add_halves(low, high)) : widen_halves(low) + widen_halves(high);
}

/* INT8 is fastest with each row fetched on its own, and the short rows of nibbles with the next tile fetched whole. */
INLINE void add_stripe_by_rows(int format, int fast, tile_stripe s, const words *scales, const quantized *x, reg *sum) {
    int runs = format == INT8 ? 2 : 1, blocks = RUNS / runs; /* runs in a block, and blocks in a register */
    size_t stripe_bytes = WIDTH * row_bytes(format, STRIPE), steps = STRIPE / DOT_BLOCK / blocks;
    reg total = *sum;
    ROLLED for (size_t step = 0; step < steps; step++, x += blocks) {
        words first = row_activations(format, x, offsetof(quantized, codes), 0);
        words second = format == INT8 ? row_activations(format, x, offsetof(quantized, signs), 0)
                                      : row_activations(format, x, offsetof(quantized, codes), 1);
        words fours[RUNS], dots[RUNS];
        const uint8_t *codes = s.at.codes + step * sizeof(words);
        UNROLL for (size_t at = 0; at < stripe_bytes / steps; at += LINE)
            if (format != INT8) prefetch_far(s.next + step * (stripe_bytes / steps), at);
        UNROLL for (int four = 0; four < RUNS; four++) {
            words products[4], w;
            UNROLL for (int r = 0; r < 4; r++, codes += s.stride) {
                __asm__("" : "+r"(codes)); /* one pointer that moves, not one in memory for each row */
                if (format == INT8) prefetch_near(codes, STRIPE);
                memcpy(&w, codes, sizeof w);
                products[r] = row_products(format, fast, w, first, second);
            }
            fours[four] = sum_each_run(products);
        }
        gather_runs(fours, dots);
        UNROLL for (int b = 0; b < blocks; b++) {
            words dot = (runs == 2 ? dots[2 * b] + dots[2 * b + 1] : dots[b]) + (uint32_t)x[b].start;
            total = fused(to_floats(dot), block_scale(format, scales, step * blocks + b) * splat(x[b].scale), total);
        }
    }
    *sum = total;
}
