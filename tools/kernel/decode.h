/* Stored weights and activations, into the order that the sums take them in. A step is 16 columns. */

/* Where a step's reg `p` goes: base + step * step_stride + p * part_stride. */
typedef struct {
    float *base;
    size_t step_stride, part_stride;
} placement;

INLINE void place_pair(placement to, size_t step, const vec *pair) {
    UNROLL for (int i = 0; i < 2; i++)
        UNROLL for (int p = 0; p < PARTS; p++)
            store(to.base + (step + i) * to.step_stride + p * to.part_stride, pair[i].part[p]);
}

/* A group that is ready for decode_reg. Whatever is not multiplied as it is stored has been expanded into `made`:
 * a packed group's bf16, or the last 16 codes of an INT6 group. The compiler keeps that in registers. */
typedef struct {
    stored_row at;
    uint8_t made[BF16_GROUP];
} opened;

INLINE void open_group(int format, const matrix *m, stored_row row, size_t group, opened *g) {
    g->at = from_group(format, row, group);
    if (format == PACKED) {
        if (__builtin_expect(*g->at.scales < ESCAPED, 1)) unpack_group(g->at.codes, high_bytes[*g->at.scales], g->made);
        else copy_group(escaped_group(m, g->at.codes), g->made);
    } else if (format == INT6) {
        typedef uint32_t run __attribute__((vector_size(16)));
        run a, b, c;
        memcpy(&a, g->at.codes, 16), memcpy(&b, g->at.codes + 16, 16), memcpy(&c, g->at.codes + 32, 16);
        run last = LAST_INT6_CODES(a, b, c);
        memcpy(g->made, &last, 16);
    }
}

/* One reg of a group: `step` is 0 to 3. */
INLINE reg decode_reg(int format, const opened *g, int step, int part) {
    const uint8_t *codes = g->at.codes, *scales = g->at.scales;
    int pair = step / 2;
    switch (format) {
    case BF16: return decode_bf16(codes + 64 * pair, step % 2, part);
    case PACKED: return decode_bf16(g->made + 64 * pair, step % 2, part);
    case INT8: return decode_int8(codes + 16 * step, part) * splat_bf16(scales);
    case INT6: return decode_int8(step < 3 ? codes + 16 * step : g->made, part) * splat_bf16(scales);
    case INT4: return decode_nibbles(codes + 16 * pair, INT4_TABLE, splat_bf16(scales), step % 2, part);
    default: return decode_nibbles(codes + 16 * pair, scales[pair], splat(1), step % 2, part);
    }
}

INLINE void decode_pair(int format, const opened *g, int step, vec *pair) {
    UNROLL for (int i = 0; i < 2; i++)
        UNROLL for (int p = 0; p < PARTS; p++) pair[i].part[p] = decode_reg(format, g, step + i, p);
}

INLINE void decode_groups(int format, const matrix *m, stored_row row, size_t groups, placement to) {
    ROLLED for (size_t group = 0; group < groups; group++) {
        opened g;
        open_group(format, m, row, group, &g);
        UNROLL for (int step = 0; step < 4; step += 2) {
            vec pair[2];
            decode_pair(format, &g, step, pair);
            place_pair(to, 4 * group + step, pair);
        }
    }
}

FUNCTION void decode_whole_groups(const matrix *m, stored_row row, size_t groups, placement to) {
    switch (m->format) { EACH_FORMAT(CASE, decode_groups, m, row, groups, to) }
}

/* `columns` weights of a row from `first` on, and finite padding up to a whole group. */
FUNCTION void decode_row(const matrix *m, size_t row, size_t first, size_t columns, placement to) {
    size_t groups = columns / GROUP, rest = columns % GROUP;
    decode_whole_groups(m, row_at(m->format, m, row, first), groups, to);
    if (!rest) return;
    stored_row tail = row_at(m->format, m, row, first + groups * GROUP);
    uint8_t codes[BF16_GROUP] = {0}, scales[4] = {0};
    memcpy(codes, tail.codes, code_bytes(m->format, rest));
    memcpy(scales + 2, tail.scales, scale_bytes(m->format, rest));
    to.base += 4 * groups * to.step_stride;
    decode_whole_groups(m, (stored_row){codes, scales + 2}, 1, to);
}

/* Ask for what decode_row will read. */
FUNCTION void prefetch_row(const matrix *m, size_t row, size_t first, size_t columns) {
    stored_row from = row_at(m->format, m, row, first);
    size_t bytes = code_bytes(m->format, columns), scales = scale_bytes(m->format, columns);
    ROLLED for (size_t at = 0; at < bytes + LINE - 1; at += LINE) prefetch_far(from.codes, least(at, bytes - 1));
    if (!scales) return;
    prefetch_far(from.scales, 0);
    prefetch_far(from.scales, scales - 1);
}

/* 32 activations. The compiler makes shuffles of this. */
INLINE void pack_pair(int format, const float *x, placement to, size_t step) {
    vec pair[2];
    UNROLL for (int i = 0; i < 2; i++) {
        float ordered[LANES];
        UNROLL for (int chain = 0; chain < LANES; chain++) ordered[chain] = x[column_in(format, i, chain)];
        UNROLL for (int p = 0; p < PARTS; p++) pair[i].part[p] = load(ordered + p * WIDTH);
    }
    place_pair(to, step, pair);
}

/* A 2-bit format's block of activations, in which each chain has 16 neighbours. */
INLINE void pack_block(const float *x, placement to, size_t step) {
    ROLLED for (int p = 0; p < PARTS; p++)
        ROLLED for (int first = 0; first < 16; first += 4) {
            words four[4];
            transpose_runs((const uint8_t *)(x + 16 * p * WIDTH + first), 16 * sizeof(float), four);
            UNROLL for (int i = 0; i < 4; i++)
                store(to.base + (step + first + i) * to.step_stride + p * to.part_stride, as_reg(four[i]));
        }
}

/* `columns` activations in the order of `format`'s weights, and zeros up to a whole group. */
FUNCTION void pack_row(int format, const float *x, size_t columns, placement to) {
    if (is_two_bit(format)) {
        for (size_t j = 0; j < columns; j += IQ_BLOCK) pack_block(x + j, to, j / LANES);
        return;
    }
    for (size_t j = 0; j < round_up(columns, GROUP); j += 32) {
        float tail[32];
        const float *from = tail;
        if (j + 32 <= columns) {
            from = x + j;
        } else {
            memset(tail, 0, sizeof tail);
            if (j < columns) memcpy(tail, x + j, (columns - j) * sizeof(float));
        }
        switch (FORMAT[format].order) {
            CASE(BF16, pack_pair, from, to, j / LANES)
            CASE(INT8, pack_pair, from, to, j / LANES)
            CASE(MXFP4, pack_pair, from, to, j / LANES)
        }
    }
}
