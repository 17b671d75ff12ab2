/* The 2-bit experts' codes, looked up. Both formats come out alike, so what multiplies them is compiled once.
 *
 * A lane takes 16 columns of a block. That is how the codes lie, and how many weights share a scale, so nothing here
 * moves between lanes. A quarter is four of those columns, as the bytes of a lane. */

#define LOOK_AHEAD 1024                                   /* bytes that are fetched ahead of a block */
#define LANE_BIAS (UNSIGNED_DOTS ? LARGEST_ENTRY + 1 : 0) /* as bias_of in integer.h */

/* One reg of a block's lanes. */
typedef struct {
    words sizes[4], signs; /* the magnitudes of each quarter; a byte of signs in each half of a lane */
    reg scale;
} found;

INLINE words load_words(const void *p) {
    words loaded;
    memcpy(&loaded, p, sizeof loaded);
    return loaded;
}

/* For words at `p` that each serve `lanes` lanes of a vec: a lane's word, moved down `bits` for each one before it. */
INLINE words shared_words(const uint8_t *p, size_t lanes, size_t bits, size_t part) {
    uint32_t each[WIDTH], shifts[WIDTH];
    UNROLL for (size_t i = 0; i < WIDTH; i++) {
        each[i] = (uint32_t)read_int32(p + (part * WIDTH / lanes + i / lanes) * 4);
        shifts[i] = (uint32_t)(i % lanes * bits);
    }
    return load_words(each) >> (load_words(shifts) + (uint32_t)(part * WIDTH % lanes * bits));
}

/* The scale comes times `unit`. */
INLINE found look_up_part(int format, const uint8_t *block, size_t part, float unit) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(words))));
    const uint8_t *codes = block + 2 + part * sizeof(words);
    words sevens, levels, second[4];
    found f;
    if (format == IQ2_XS) {
        look_up_entries(grids + IQ2_GRID, codes, 0, 511, f.sizes);
        sevens = (words)((halves)load_words(codes) >> 9);
        levels = shared_words(block + 66, 8, 4, part) & 15;
    } else {
        look_up_entries(grids + IQ3_GRID, codes, 0, 255, f.sizes);
        look_up_entries(grids + IQ3_GRID, codes, 8, 255, second);
        f.sizes[1] = second[0], f.sizes[3] = second[2];
        words fourteen = shared_words(block + 66, 2, 14, part);
        sevens = (fourteen & 0x7f) | (fourteen << 9 & 0x007f0000);
        levels = shared_words(block + 66, 2, 0, part) >> 28;
    }
    int8_t eighth[16];
    UNROLL for (int i = 0; i < 16; i++) eighth[i] = (int8_t)((i ^ i >> 1 ^ i >> 2 ^ i >> 3) % 2 * -128);
    words folded = sevens ^ (words)((halves)sevens >> 4); /* x86's lookup ignores the bits above these four itself */
    f.signs = sevens | look_up(eighth, UNSIGNED_DOTS ? folded : folded & 0x000f000f);
    float level = format == IQ2_XS ? unit / 4 : unit / 2;
    f.scale = fused(to_floats(levels), splat(level), splat(level / 2)) * splat(fp16_values[read_uint16(block)]);
    return f;
}

/* The bytes of `a`, times the signs of a quarter. */
INLINE words with_signs(const found *f, int quarter, words a) {
    return negate_where(a, pick_bytes(f->signs, quarter / 2 * 0x02020202u), quarter % 2);
}

/* A block is longer than a cache line. */
INLINE void prefetch_block(int format, const uint8_t *block) {
    prefetch_near(block, LOOK_AHEAD), prefetch_near(block, LOOK_AHEAD + FORMAT[format].block_bytes / 2);
}

INLINE void look_up_rows(int format, int exactly, const uint8_t *const *rows, size_t count, size_t blocks,
                         looked_up *to) {
    typedef int8_t bytes __attribute__((vector_size(sizeof(words))));
    ROLLED for (size_t r = 0; r < count; r++, to++) {
        const uint8_t *block = rows[r];
        ROLLED for (size_t b = 0; b < blocks; b++, block += FORMAT[format].block_bytes) {
            prefetch_block(format, block);
            ROLLED for (size_t p = 0; p < PARTS; p++) {
                found f = look_up_part(format, block, p, exactly ? 0x1p-24f : 1);
                UNROLL for (int i = 0; i < 4; i++) {
                    bytes four = (bytes)with_signs(&f, i, f.sizes[i]) + (int8_t)(exactly ? 0 : LANE_BIAS);
                    memcpy(to->codes[4 * b + i] + p * sizeof(words), &four, sizeof four);
                }
                store(to->scales[b] + p * WIDTH, f.scale);
            }
        }
    }
}

/* At most a slab of `count` rows: for `column_of` if `exactly`, and otherwise with a bias, for `dot_lanes`. */
FUNCTION void look_up_slab(int format, int exactly, const uint8_t *const *rows, size_t count, size_t blocks,
                           looked_up *to) {
    if (exactly) {
        switch (format) { EACH_TWO_BIT_FORMAT(CASE, look_up_rows, 1, rows, count, blocks, to) }
    } else {
        switch (format) { EACH_TWO_BIT_FORMAT(CASE, look_up_rows, 0, rows, count, blocks, to) }
    }
}

/* One of each lane's 16 codes. It becomes a float from the top of its lane, which the scale makes up for. */
INLINE reg column_of(const looked_up *w, size_t block, size_t part, int column) {
    words four = load_words(w->codes[4 * block + column / 4] + part * sizeof(words));
    return to_floats(pick_bytes(four, (uint32_t)column % 4 << 24 | 0x808080));
}

/* For panel_tile: the codes as floats, and apart from them a vec of scales for each block. */
INLINE void decode_blocks(int format, const uint8_t *block, size_t blocks, placement to, float *scales) {
    looked_up w;
    look_up_slab(format, 1, &block, 1, blocks, &w);
    ROLLED for (size_t b = 0; b < blocks; b++)
        ROLLED for (size_t p = 0; p < PARTS; p++) {
            reg columns[16];
            UNROLL for (int j = 0; j < 16; j++) columns[j] = column_of(&w, b, p, j);
            UNROLL for (int j = 0; j < 16; j++)
                store(to.base + (16 * b + j) * to.step_stride + p * to.part_stride, columns[j]);
            store(scales + b * LANES + p * WIDTH, load(w.scales[b] + p * WIDTH));
        }
}
