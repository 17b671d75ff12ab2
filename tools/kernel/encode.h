/* bf16 rows into the other spines' formats, a group at a time. Every instruction set writes the same bytes. */

#define CANDIDATES 8 /* scales that are tried for a group of INT6 or INT4 */

INLINE uint16_t weight_bits(const uint8_t *bf16, int column) {
    uint16_t bits;
    memcpy(&bits, bf16 + 2 * column, 2);
    return bits;
}

INLINE int largest_magnitude(const uint8_t *bf16) {
    int16_t largest = 0;
    ROLLED for (int j = 0; j < GROUP; j++) {
        int16_t bits = weight_bits(bf16, j) & 0x7fff;
        largest = bits > largest ? bits : largest;
    }
    return largest;
}

/* The scale is the largest magnitude over 127, rounded up to bf16 so that no code overflows. Each code is the weight
 * over that stored scale, rounded to the nearest, ties to even. */
INLINE uint16_t encode_int8(const uint8_t *restrict bf16, int largest, uint8_t *restrict codes) {
    uint16_t stored = (uint16_t)((to_bits(from_bits((uint32_t)largest << 16) / 127) + 0xffff) >> 16);
    float scale = stored ? from_bits((uint32_t)stored << 16) : 1;
    for (int j = 0; j < GROUP; j++) codes[j] = (uint8_t)to_bits(read_bf16(bf16 + 2 * j) / scale + ROUNDER);
    return stored;
}

/* The nearest of the 64 bytes whose low two bits are `low`. */
INLINE reg nearest_int6(reg x, words low) {
    reg quarter = clamp((x - to_floats(low)) * splat(0.25f), -32, 31);
    return fused(quarter + splat(ROUNDER) - splat(ROUNDER), splat(4), to_floats(low));
}

/* q = the integers nearest to x times `factor` that the format can store. */
INLINE void nearest_integers(int format, const float *x, float factor, float *q) {
    int lanes = format == INT6 ? LANES : 0, columns = format == INT4 ? GROUP : 0;
    ROLLED for (int lane = 0; lane < lanes; lane += WIDTH) {
        reg last = nearest_int6(load(x + 48 + lane) * splat(factor), (words){0});
        store(q + 48 + lane, last);
        UNROLL for (int run = 0; run < 3; run++) {
            words low = as_words(last + splat(ROUNDER)) >> (6 - 2 * run) & 3;
            store(q + 16 * run + lane, nearest_int6(load(x + 16 * run + lane) * splat(factor), low));
        }
    }
    ROLLED for (int j = 0; j < columns; j += WIDTH) {
        reg wanted = load(x + j) * splat(factor), value = splat(INT4_VALUES[0]);
        UNROLL for (int i = 1; i < 16; i++)
            value = if_less(splat((INT4_VALUES[i - 1] + INT4_VALUES[i]) * 0.5f), wanted, splat(INT4_VALUES[i]), value);
        store(q + j, value);
    }
}

/* Each candidate maps the weight of the largest magnitude to about one end of the format's range. The scale, which may
 * be negative, is the least-squares one for the candidate that fits best, rounded to bf16. Leaves the integers in q. */
INLINE uint16_t fit_scale(int format, const uint8_t *bf16, int largest, float *q) {
    static const float ends[2][CANDIDATES] = {{-124, -126, -128, -130, -132, 123, 125, 127},
                                              {-58, -62, -66, -70, -74, 54, 58, 62}};
    int positive = 0;
    for (int j = 0; j < GROUP; j++) positive |= weight_bits(bf16, j) == largest;
    float extreme = largest ? from_bits((uint32_t)largest << 16 | (uint32_t)!positive << 31) : 1;
    float x[GROUP], best = 0, scale = 0;
    for (int j = 0; j < GROUP; j++) x[j] = read_bf16(bf16 + 2 * j) / extreme;
    ROLLED for (int candidate = 0; candidate < CANDIDATES; candidate++) {
        nearest_integers(format, x, ends[format == INT4][candidate], q);
        vec chains[4];
        float sums[4] = {0}; /* q x, and q q */
        clear(chains, 4);
        ROLLED for (int j = 0; j < GROUP; j += LANES)
            UNROLL for (int p = 0; p < PARTS; p++) {
                reg value = load(q + j + p * WIDTH);
                chains[0].part[p] = fused(value, load(x + j + p * WIDTH), chains[0].part[p]);
                chains[1].part[p] = fused(value, value, chains[1].part[p]);
            }
        add_sums(chains, sums);
        float factor = sums[1] ? sums[0] / sums[1] : 0;
        if (factor * sums[0] > best) best = factor * sums[0], scale = factor;
    }
    uint16_t stored = (uint16_t)((to_bits(scale * extreme) + 0x8000) >> 16);
    nearest_integers(format, x, stored & 0x7fff ? extreme / from_bits((uint32_t)stored << 16) : 0, q);
    return stored;
}

INLINE uint16_t encode_fitted(int format, const uint8_t *restrict bf16, int largest, uint8_t *restrict codes) {
    float q[GROUP];
    int8_t whole[GROUP];
    uint8_t nibbles[GROUP] = {0};
    uint16_t stored = fit_scale(format, bf16, largest, q);
    for (int j = 0; j < GROUP; j++) whole[j] = (int8_t)to_bits(q[j] + ROUNDER);
    if (format == INT6) return memcpy(codes, whole, 48), stored;
    ROLLED for (int i = 1; i < 16; i++)
        for (int j = 0; j < GROUP; j++) nibbles[j] += whole[j] >= INT4_VALUES[i];
    for (int j = 0; j < GROUP / 2; j++) codes[j] = (uint8_t)(nibbles[2 * j] | nibbles[2 * j + 1] << 4);
    return stored;
}

/* Returns the group's top, or ESCAPED. Columns from `n` on are given the top, so that padding causes no escape. */
INLINE uint16_t encode_packed(const uint8_t *restrict bf16, size_t n, int largest, uint8_t *restrict codes) {
    uint8_t top = (uint8_t)(largest >> 8), distances = 0, nibbles[GROUP], low[GROUP], placed[GROUP];
    for (int j = 0; j < GROUP; j++) {
        uint16_t bits = weight_bits(bf16, j);
        uint8_t distance = j < (int)n ? (uint8_t)(top - (bits >> 8 & 127)) : 0;
        distances |= distance;
        nibbles[j] = (uint8_t)(distance | bits >> 15 << 3);
        low[j] = (uint8_t)bits;
    }
    if (distances > 7) return ESCAPED;
    UNROLL for (int j = 0; j < GROUP; j += 8) {
        memcpy(codes + packed_place(j), low + j, 8);
        memcpy(placed + packed_place(j), nibbles + j, 8);
    }
    for (int j = 0; j < GROUP / 2; j++) codes[GROUP + j] = (uint8_t)(placed[j] | placed[GROUP / 2 + j] << 4);
    return top;
}

/* Sets `*size` to the bytes written, or to SIZE_MAX if a lossy format meets a weight that is not finite. */
INLINE void encode_as(int format, const uint8_t *bf16, size_t rows, size_t columns, uint8_t *out, size_t *size) {
    size_t stride = row_bytes(format, columns), end = rows * stride;
    uint32_t escapes = 0;
    *size = SIZE_MAX;
    for (size_t row = 0; row < rows; row++, bf16 += 2 * columns) {
        uint8_t *to = out + row * stride, *scale = to + code_bytes(format, columns);
        to[stride - 1] = 0;
        for (size_t j = 0; j < columns; j += GROUP, scale += FORMAT[format].scale_size) {
            uint8_t padded[BF16_GROUP], codes[BF16_GROUP] = {0};
            size_t n = least(GROUP, columns - j);
            const uint8_t *group = bf16 + 2 * j;
            if (n < GROUP) group = memcpy(memset(padded, 0, sizeof padded), group, 2 * n);
            prefetch_near(group, 2048);
            prefetch_near(group, 2048 + LINE);
            int largest = largest_magnitude(group);
            if (format != PACKED && largest >= 0x7f80) return;
            uint16_t stored = format == PACKED ? encode_packed(group, n, largest, codes)
                              : format == INT8 ? encode_int8(group, largest, codes)
                                               : encode_fitted(format, group, largest, codes);
            if (format == PACKED && stored == ESCAPED) {
                memcpy(codes, &escapes, 4);
                memcpy(out + end + (size_t)escapes++ * BF16_GROUP, group, BF16_GROUP);
            }
            if (n == GROUP) memcpy(to + code_bytes(format, j), codes, code_bytes(format, GROUP));
            else memcpy(to + code_bytes(format, j), codes, code_bytes(format, n));
            memcpy(scale, &stored, FORMAT[format].scale_size);
        }
    }
    *size = end + (size_t)escapes * BF16_GROUP;
}

FUNCTION size_t encode_rows(int format, const uint8_t *bf16, size_t rows, size_t columns, uint8_t *out) {
    size_t size = SIZE_MAX;
    switch (format) {
        CASE(PACKED, encode_as, bf16, rows, columns, out, &size)
        CASE(INT8, encode_as, bf16, rows, columns, out, &size)
        CASE(INT6, encode_as, bf16, rows, columns, out, &size)
        CASE(INT4, encode_as, bf16, rows, columns, out, &size)
    }
    return size;
}

FUNCTION void unpack_rows(const matrix *m, uint8_t *bf16) {
    for (size_t row = 0; row < m->rows; row++)
        for (size_t j = 0; j < m->columns; j += GROUP) {
            opened g;
            open_group(PACKED, m, row_at(PACKED, m, row, j), 0, &g);
            memcpy(bf16 + 2 * (row * m->columns + j), g.made, 2 * least(GROUP, m->columns - j));
        }
}
