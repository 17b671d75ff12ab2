/* Weights and activations, brought into the order that the sums take them in. A step is 16 columns. */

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

/* One reg of a row's group: `step` is 0 to 3. */
INLINE reg decode_reg(int format, stored_row row, size_t group, int step, int part) {
    const uint8_t *codes = row.codes + group * code_bytes(format, GROUP) + step / 2 * code_bytes(format, 32);
    if (format == BF16) return decode_bf16(codes, step % 2, part);
    if (format == INT8) return decode_int8(codes, row.scales + 2 * group, step % 2, part);
    return decode_mxfp4(codes, row.scales[2 * group + step / 2], step % 2, part);
}

INLINE void decode_pair(int format, stored_row row, size_t group, int step, vec *pair) {
    UNROLL for (int i = 0; i < 2; i++)
        UNROLL for (int p = 0; p < PARTS; p++) pair[i].part[p] = decode_reg(format, row, group, step + i, p);
}

INLINE void decode_groups(int format, stored_row row, size_t groups, placement to) {
    ROLLED for (size_t group = 0; group < groups; group++)
        UNROLL for (int step = 0; step < 4; step += 2) {
            vec pair[2];
            decode_pair(format, row, group, step, pair);
            place_pair(to, 4 * group + step, pair);
        }
}

FUNCTION void decode_whole_groups(int format, stored_row row, size_t groups, placement to) {
    if (format == BF16) decode_groups(BF16, row, groups, to);
    else if (format == INT8) decode_groups(INT8, row, groups, to);
    else decode_groups(MXFP4, row, groups, to);
}

/* `columns` weights of a row from `first` on, and zeros up to a whole group. */
FUNCTION void decode_row(const matrix *m, size_t row, size_t first, size_t columns, placement to) {
    size_t groups = columns / GROUP, rest = columns % GROUP;
    decode_whole_groups(m->format, row_at(m->format, m, row, first), groups, to);
    if (!rest) return;
    stored_row tail = row_at(m->format, m, row, first + groups * GROUP);
    uint8_t codes[2 * GROUP] = {0}, scales[4] = {0};
    memcpy(codes, tail.codes, code_bytes(m->format, rest));
    memcpy(scales + 2, tail.scales, scale_bytes(m->format, rest));
    to.base += 4 * groups * to.step_stride;
    decode_whole_groups(m->format, (stored_row){codes, scales + 2}, 1, to);
}

/* Ask for what decode_row will read. */
FUNCTION void prefetch_row(const matrix *m, size_t row, size_t first, size_t columns) {
    stored_row from = row_at(m->format, m, row, first);
    size_t bytes = code_bytes(m->format, columns);
    ROLLED for (size_t at = 0; at < bytes + LINE - 1; at += LINE) prefetch_far(from.codes, least(at, bytes - 1));
    if (m->format == BF16) return;
    prefetch_far(from.scales, 0);
    prefetch_far(from.scales, scale_bytes(m->format, columns) - 1);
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

/* `columns` activations in the order of `format`'s weights, and zeros up to a whole group. */
FUNCTION void pack_row(int format, const float *x, size_t columns, placement to) {
    for (size_t j = 0; j < round_up(columns, GROUP); j += 32) {
        float tail[32];
        const float *from = tail;
        if (j + 32 <= columns) {
            from = x + j;
        } else {
            memset(tail, 0, sizeof tail);
            if (j < columns) memcpy(tail, x + j, (columns - j) * sizeof(float));
        }
        if (format == BF16) pack_pair(BF16, from, to, j / LANES);
        else if (format == INT8) pack_pair(INT8, from, to, j / LANES);
        else pack_pair(MXFP4, from, to, j / LANES);
    }
}
