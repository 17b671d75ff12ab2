/* Dot products for AVX2 and AVX-512, from pair_products, add_halves, widen_halves and, with VNNI, dot_of_lanes. */

INLINE words splat_four(const int8_t *bytes, int step) {
    return (words){0} + (uint32_t)read_int32((const uint8_t *)bytes + 4 * step);
}

INLINE words dot_step(int largest, int fast, words w, const quantized *x, int step, words sum) {
    words codes = splat_four(x->codes, step);
#if WIDTH == 16
    if (fast) return dot_of_lanes(sum, w, codes);
#endif
    if (sums_halves(largest, fast)) sum = add_halves(sum, pair_products(w, codes));
    else if (largest < 128) sum += widen_halves(pair_products(w, codes));
    else sum += widen_halves(pair_products(codes, w ^ splat_four(x[1].codes, step)));
    OPAQUE(sum); /* or clang sums the steps as a tree, and runs out of registers */
    return sums_halves(largest, fast) && step == DOT_BLOCK / 4 - 1 ? widen_halves(sum) : sum;
}

INLINE words dot_lanes(int fast, words w, words x, words sum) {
#if WIDTH == 16
    if (fast) return dot_of_lanes(sum, w, x);
#endif
    (void)fast;
    return sum + widen_halves(pair_products(w, x));
}
