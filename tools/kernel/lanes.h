/* Ragged ends, sums and exponentials, from an instruction set's few operations. All are IEEE operations in a fixed
 * order, so every instruction set gives the same bits; libm's functions would differ from system to system. */

/* The first `n` floats, and zeros. */
INLINE reg load_some(const float *p, size_t n) {
    if (WIDTH == 1 || __builtin_expect(n >= WIDTH, 1)) return load(p);
    float lanes[WIDTH] = {0};
    memcpy(lanes, p, n * sizeof(float));
    return load(lanes);
}

INLINE void store_some(float *p, reg a, size_t n) {
    if (WIDTH == 1 || __builtin_expect(n >= WIDTH, 1)) {
        store(p, a);
    } else {
        float lanes[WIDTH];
        store(lanes, a);
        memcpy(p, lanes, n * sizeof(float));
    }
}

INLINE float first_lane(reg a) {
    float lanes[WIDTH];
    store(lanes, a);
    return lanes[0];
}

INLINE words as_words(reg a) {
    words bits;
    memcpy(&bits, &a, sizeof bits);
    return bits;
}

INLINE reg as_reg(words bits) {
    reg a;
    memcpy(&a, &bits, sizeof a);
    return a;
}

INLINE void clear(vec *v, int count) {
    UNROLL for (int i = 0; i < count; i++)
        UNROLL for (int p = 0; p < PARTS; p++) v[i].part[p] = splat(0);
}

/* The sum of x, or of its squares: 16 chains, folded like a matmul's after each slab. */
INLINE float sum_of(const float *x, size_t n, int squares) {
    float sums[4] = {0};
    reg one = splat(1);
    for (size_t slab = 0; slab < n; slab += SLAB) {
        vec chains[4];
        clear(chains, 4);
        size_t end = least(n, slab + SLAB);
        float tail[LANES] = {0};
        for (size_t j = slab; j < end; j += LANES) {
            const float *from = j + LANES <= end ? x + j : memcpy(tail, x + j, (end - j) * sizeof(float));
            UNROLL for (int p = 0; p < PARTS; p++) {
                reg a = load(from + p * WIDTH);
                chains[0].part[p] = fused(a, squares ? a : one, chains[0].part[p]);
            }
        }
        add_sums(chains, sums);
    }
    return sums[0];
}

FUNCTION float plain_sum(const float *x, size_t n) { return sum_of(x, n, 0); }
FUNCTION float sum_of_squares(const float *x, size_t n) { return sum_of(x, n, 1); }

/* NaN passes through. */
INLINE reg clamp(reg x, float low, float high) {
    x = if_less(x, splat(low), splat(low), x);
    return if_less(splat(high), x, splat(high), x);
}

/* Adding this rounds a small float to an integer, and leaves that in the low bits. */
#define ROUNDER 12582912.0f

INLINE reg two_to_the(reg whole) { return bits_to_exponent(whole + splat(ROUNDER + 127)); }

/* Writes x as n ln 2 + r with |r| <= ln 2 / 2, and returns e^r - 1 by its series. */
INLINE reg reduced_expm1(reg x, reg *n) {
    *n = fused(x, splat(1.44269504f), splat(ROUNDER)) - splat(ROUNDER);
    reg r = fused(*n, splat(1.90465430e-9f), fused(*n, splat(-0.693147182f), x));
    reg series = fused(r, splat(1.0f / 5040), splat(1.0f / 720));
    series = fused(r, series, splat(1.0f / 120));
    series = fused(r, series, splat(1.0f / 24));
    series = fused(r, series, splat(1.0f / 6));
    series = fused(r, series, splat(0.5f));
    return fused(r * r, series, r);
}

INLINE reg exp_of(reg x) {
    reg n, fraction = reduced_expm1(clamp(x, -105, 89), &n);
    reg half = fused(n, splat(0.5f), splat(ROUNDER)) - splat(ROUNDER); /* 2^n itself may not be a float */
    return (fraction + splat(1)) * two_to_the(half) * two_to_the(n - half);
}

FUNCTION float exp_of_one(float x) { return first_lane(exp_of(splat(x))); }

INLINE reg sigmoid_of(reg x) { return splat(1) / (splat(1) + exp_of(-x)); }

/* (e^2x - 1) / (e^2x + 1), from e^2x - 1 itself, which keeps its precision near zero. */
INLINE reg tanh_of(reg x) {
    reg n, fraction = reduced_expm1(clamp(x + x, -20, 20), &n), power = two_to_the(n);
    reg less_one = fused(power, fraction, power - splat(1));
    return less_one / (less_one + splat(2));
}
