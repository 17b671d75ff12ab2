/* bf16 rows to int8 rows. Plain loops over one group, which the compiler vectorises for each instruction set. */

/* The scale is the largest magnitude over 127, rounded up to bf16 so that no code overflows. Each code is the weight
 * over that stored scale, rounded to the nearest, ties to even. Returns the largest magnitude's bits. */
INLINE int quantize_group(const uint8_t *restrict bf16, uint8_t *restrict codes, uint8_t *restrict scale_to) {
    int16_t largest = 0;
    ROLLED for (int j = 0; j < GROUP; j++) {
        int16_t bits;
        memcpy(&bits, bf16 + 2 * j, 2);
        bits &= 0x7fff;
        largest = bits > largest ? bits : largest;
    }
    uint16_t stored = (uint16_t)((to_bits(from_bits((uint32_t)largest << 16) / 127) + 0xffff) >> 16);
    memcpy(scale_to, &stored, 2);
    float scale = stored ? from_bits((uint32_t)stored << 16) : 1;
    for (int j = 0; j < GROUP; j++) codes[j] = (uint8_t)to_bits(read_bf16(bf16 + 2 * j) / scale + ROUNDER);
    return largest;
}

FUNCTION int quantize_rows(const uint8_t *bf16, size_t rows, size_t columns, uint8_t *out) {
    int not_finite = 0;
    for (size_t row = 0; row < rows; row++, bf16 += 2 * columns, out += row_bytes(INT8, columns)) {
        uint8_t *scale = out + round_up(columns, 2), padded[2 * GROUP], codes[GROUP];
        for (size_t j = 0; j < columns; j += GROUP, scale += 2) {
            size_t n = least(GROUP, columns - j);
            if (n < GROUP) memcpy(memset(padded, 0, sizeof padded), bf16 + 2 * j, 2 * n);
            prefetch_near(bf16 + 2 * j, 2048);
            prefetch_near(bf16 + 2 * j, 2048 + LINE);
            int largest = quantize_group(n < GROUP ? padded : bf16 + 2 * j, n < GROUP ? codes : out + j, scale);
            not_finite |= largest >= 0x7f80;
            if (n < GROUP) memcpy(out + j, codes, round_up(n, 2));
        }
    }
    return not_finite;
}
