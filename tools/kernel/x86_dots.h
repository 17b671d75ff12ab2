/* dot_step for AVX2 and AVX-512, from pair_products, add_halves, widen_halves and, with VNNI, dot_of_four. */

typedef struct {
    words whole, halves; /* halves: 16-bit sums that are not yet in `whole` */
} dot_sum;

INLINE words splat_four(const int8_t *bytes, int step) {
    return (words){0} + (uint32_t)read_int32((const uint8_t *)bytes + 4 * step);
}

INLINE void dot_step(int largest, int fast, words w, const quantized *x, int step, dot_sum *sum) {
    words codes = splat_four(x->codes, step);
#if WIDTH == 16
    if (fast) {
        sum->whole = dot_of_four(sum->whole, w, x->codes + 4 * step);
        return;
    }
#else
    (void)fast;
#endif
    if (largest == 128) {
        sum->whole += widen_halves(pair_products(codes, w ^ splat_four(x->signs, step)));
    } else {
        int run = largest <= 16 ? 4 : 1; /* so many pairs of products fit 16 bits */
        sum->halves = step % run ? add_halves(sum->halves, pair_products(w, codes)) : pair_products(w, codes);
        if (step % run == run - 1) sum->whole += widen_halves(sum->halves);
        else OPAQUE(sum->halves);
    }
    OPAQUE(sum->whole); /* or clang sums the steps as a tree, and runs out of registers */
}
