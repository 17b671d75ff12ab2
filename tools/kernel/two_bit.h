/* The 2-bit experts' codes, looked up a slab of a row at a time. Both formats come out alike, as a `looked_up`, so all
 * that multiplies them is compiled once for the two.
 *
 * A lane takes 16 columns of a block. That is how the codes lie, and how many weights share a scale, so nothing here
 * moves between lanes. */

INLINE words load_words(const void *p) {
    words loaded;
    memcpy(&loaded, p, sizeof loaded);
    return loaded;
}

/* For words at `p` that each serve `lanes` lanes of a vec: a lane's word, moved down `bits` for each one before it. */
INLINE words shared_words(const uint8_t *p, int lanes, int bits, int part) {
    uint32_t each[WIDTH], shifts[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) {
        int lane = part * WIDTH + i;
        each[i] = (uint32_t)read_int32(p + lane / lanes * 4), shifts[i] = (uint32_t)(lane % lanes * bits);
    }
    return load_words(each) >> load_words(shifts);
}

/* Each half of a lane has seven signs. The eighth makes their count even. */
INLINE words with_eighth_signs(words sevens) {
    int8_t odd[16];
    UNROLL for (int i = 0; i < 16; i++) odd[i] = (int8_t)((i ^ i >> 1 ^ i >> 2 ^ i >> 3) % 2 * -128);
    return sevens | look_up(odd, (sevens ^ sevens >> 4) & 0x000f000f);
}

INLINE void look_up_blocks(int format, const uint8_t *block, size_t blocks, ptrdiff_t ahead, int8_t bias, float unit,
                           looked_up *to) {
    typedef int8_t bytes __attribute__((vector_size(sizeof(words))));
    const grid_entry *grid = grids[format == IQ3_XXS];
    size_t size = FORMAT[format].block_bytes;
    /* Scalar loads bound the lookups, so registers work out the addresses, and each then costs one load. */
    uint16_t offsets[SLAB / IQ_BLOCK][2][2 * LANES] ALIGNED;
    ROLLED for (size_t b = 0; b < blocks; b++) {
        prefetch_near(block + b * size, ahead), prefetch_near(block + b * size, ahead + (ptrdiff_t)size / 2);
        UNROLL for (int p = 0; p < PARTS; p++)
            UNROLL for (int odd = 0; odd <= (format == IQ3_XXS); odd++) {
                words codes = load_words(block + b * size + 2 + p * sizeof(words)) >> 8 * odd;
                words at = (codes & (format == IQ2_XS ? 0x01ff01ff : 0x00ff00ff)) * (uint32_t)sizeof(grid_entry);
                memcpy(offsets[b][odd] + 2 * p * WIDTH, &at, sizeof at);
            }
    }
    ROLLED for (size_t b = 0; b < blocks; b++, block += size) {
        reg scale = splat(fp16_values[block[0] | block[1] << 8]);
        UNROLL for (int p = 0; p < PARTS; p++) {
            words sevens, levels;
            if (format == IQ2_XS) {
                sevens = load_words(block + 2 + p * sizeof(words)) >> 9 & 0x007f007f;
                levels = shared_words(block + 66, 8, 4, p) & 15;
            } else {
                words fourteen = shared_words(block + 66, 2, 14, p);
                sevens = (fourteen & 0x7f) | (fourteen << 9 & 0x007f0000);
                levels = shared_words(block + 66, 2, 0, p) >> 28;
            }
            float level = format == IQ2_XS ? unit / 4 : unit / 2;
            store(to->scales[b] + p * WIDTH, fused(to_floats(levels), splat(level), splat(level / 2)) * scale);
            words signs = with_eighth_signs(sevens);
            UNROLL for (int half = 0; half < 2; half++) {
                words found[3], eight = pick_bytes(signs, 0x02020202u * half);
                UNROLL for (int odd = 0; odd <= (format == IQ3_XXS); odd++)
                    look_up_entries(grid, offsets[b][odd] + 2 * p * WIDTH + half, found + odd);
                UNROLL for (int i = 0; i < 2; i++) {
                    words four = negate_where(found[i], eight, 0x08040201u << 4 * i);
                    if (UNSIGNED_DOTS) four = (words)((bytes)four + bias);
                    memcpy(to->codes[4 * b + 2 * half + i] + 4 * p * WIDTH, &four, sizeof four);
                }
            }
        }
    }
}

/* `blocks` of them, at most a slab. The weights are (code - bias) * scale / unit, and only UNSIGNED_DOTS has a bias.
 * What lies `ahead` bytes on is fetched meanwhile. */
FUNCTION void look_up_slab(int format, const uint8_t *block, size_t blocks, ptrdiff_t ahead, int8_t bias, float unit,
                           looked_up *to) {
    switch (format) {
        CASE(IQ2_XS, look_up_blocks, block, blocks, ahead, bias, unit, to)
        CASE(IQ3_XXS, look_up_blocks, block, blocks, ahead, bias, unit, to)
    }
}
