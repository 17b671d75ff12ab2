/* The table of weight formats, and where a row's bytes lie. The top of fused_gemv.c draws each format. */

enum { BF16, INT8, MXFP4, PACKED, INT6, INT4, IQ2_XS, IQ3_XXS, FORMATS };

/* Calls X(format, ...) for each format, so that the code for it is compiled with the format as a constant. */
#define EACH_INTEGER_FORMAT(X, ...) X(INT8, __VA_ARGS__) X(MXFP4, __VA_ARGS__) X(INT6, __VA_ARGS__) X(INT4, __VA_ARGS__)
#define EACH_FORMAT(X, ...) X(BF16, __VA_ARGS__) X(PACKED, __VA_ARGS__) EACH_INTEGER_FORMAT(X, __VA_ARGS__)
#define EACH_TWO_BIT_FORMAT(X, ...) X(IQ2_XS, __VA_ARGS__) X(IQ3_XXS, __VA_ARGS__) /* these have code of their own */

enum {
    IQ_BLOCK = 256,     /* columns in a block of a 2-bit format */
    LARGEST_ENTRY = 63, /* bounds the magnitudes in its grid */
};

static const struct {
    unsigned bits;          /* of a weight's code */
    unsigned multiple;      /* a row's codes are padded to so many */
    unsigned scale_columns; /* share one scale... */
    unsigned scale_size;    /* ...of so many bytes */
    int order;              /* the format whose order of sums it has */
    int largest;            /* bounds a code's magnitude as an integer; 0 if the codes are not integers */
    unsigned block_bytes;   /* of a 2-bit format's block, which has its scales inside; 0 for the others */
} FORMAT[FORMATS] = {
    [BF16] = {16, 1, GROUP, 0, BF16, 0, 0},
    [PACKED] = {12, GROUP, GROUP, 1, BF16, 0, 0},
    [INT8] = {8, 2, GROUP, 2, INT8, 128, 0},
    [INT6] = {6, GROUP, GROUP, 2, INT8, 128, 0},
    [INT4] = {4, GROUP, GROUP, 2, MXFP4, 64, 0},
    [MXFP4] = {4, 2, 32, 1, MXFP4, 12, 0},
    [IQ2_XS] = {0, IQ_BLOCK, GROUP, 0, IQ2_XS, LARGEST_ENTRY, 74},
    [IQ3_XXS] = {0, IQ_BLOCK, GROUP, 0, IQ2_XS, LARGEST_ENTRY, 98},
};

ALWAYS_INLINE int is_two_bit(int format) { return format >= IQ2_XS; }

enum {
    BF16_GROUP = 2 * GROUP, /* bytes */
    ESCAPED = 128,          /* in place of a packed group's top */
};

typedef struct {
    int format;
    size_t rows, columns;
    const uint8_t *data;
    const uint8_t *apart; /* what lies outside the rows: MXFP4's scales, or PACKED's escaped groups */
    size_t apart_size;
} matrix;

typedef struct {
    const uint8_t *codes, *scales;
} stored_row;

ALWAYS_INLINE size_t code_bytes(int format, size_t columns) {
    if (is_two_bit(format)) return columns * FORMAT[format].block_bytes / IQ_BLOCK;
    size_t spare = FORMAT[format].multiple - 1;
    return ((columns + spare) & ~spare) * FORMAT[format].bits / 8;
}

ALWAYS_INLINE size_t scale_bytes(int format, size_t columns) {
    return ceil_div(columns * (GROUP / FORMAT[format].scale_columns), GROUP) * FORMAT[format].scale_size;
}

ALWAYS_INLINE size_t row_bytes(int format, size_t columns) {
    if (format == MXFP4) return code_bytes(format, columns);
    return round_up(code_bytes(format, columns) + scale_bytes(format, columns), 2);
}

/* From one row's scales to the next one's. */
ALWAYS_INLINE size_t scale_stride(int format, size_t columns) {
    return format == MXFP4 ? scale_bytes(format, columns) : row_bytes(format, columns);
}

ALWAYS_INLINE stored_row from_group(int format, stored_row row, size_t group) {
    if (is_two_bit(format)) return (stored_row){row.codes + code_bytes(format, group * GROUP), row.scales};
    return (stored_row){row.codes + group * code_bytes(format, GROUP), row.scales + group * scale_bytes(format, GROUP)};
}

/* Row `index`, from `column` on, which is a multiple of GROUP, or of a 2-bit format's block. */
ALWAYS_INLINE stored_row row_at(int format, const matrix *m, size_t index, size_t column) {
    const uint8_t *first_scales = format == MXFP4 ? m->apart : m->data + code_bytes(format, m->columns);
    stored_row row = {m->data + index * row_bytes(format, m->columns),
                      first_scales + index * scale_stride(format, m->columns)};
    return from_group(format, row, column / GROUP);
}

/* Which of 32 columns a chain takes in their first step (0) or their second (1). Each format's order is the one
 * that is cheapest to decode; the activations are rearranged to match. */
ALWAYS_INLINE int column_in(int format, int step, int chain) {
    switch (FORMAT[format].order) {
    case BF16: return 2 * chain + step;
    case INT8: return 16 * step + chain;
    default: return 16 * step + chain % 2 * 8 + chain % 8 / 2 * 2 + chain / 8;
    }
}

/* Where a column's low byte lies in a packed group: where interleaving bytes, 16 at a time, puts it back in order. */
ALWAYS_INLINE int packed_place(int column) { return column % 32 / 8 * 16 + column / 32 * 8 + column % 8; }

/* The last 16 codes of an INT6 group are the low bits of its three runs of 16 bytes. This takes words of any width. */
#define LAST_INT6_CODES(a, b, c) (((a) << 6 & 0xc0c0c0c0) | ((b) << 4 & 0x30303030) | ((c) << 2 & 0x0c0c0c0c))

/* The 16 values of a four-bit code: for each of MXFP4's scale bytes, and then for INT4. Only their upper two bytes
 * are ever set, so byte shuffles can look them up too: nibble_bytes[t][0] holds bits 16 to 23, and [t][1] the rest. */
enum { INT4_TABLE = 256 };
static float nibble_values[INT4_TABLE + 1][16] ALIGNED;
static uint8_t nibble_bytes[INT4_TABLE + 1][2][16] ALIGNED;
static const int8_t INT4_VALUES[16] = {-64, -52, -41, -32, -24, -17, -11, -5, 0, 6, 12, 19, 26, 34, 44, 56};
static const int8_t MXFP4_DOUBLED[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

static uint8_t high_bytes[ESCAPED][16] ALIGNED; /* of a packed weight, by its group's top and its nibble */
static uint8_t group_of_nan[BF16_GROUP];

static void set_nibble(int table, int code, uint32_t bits) {
    nibble_values[table][code] = from_bits(bits);
    nibble_bytes[table][0][code] = (uint8_t)(bits >> 16);
    nibble_bytes[table][1][code] = (uint8_t)(bits >> 24);
}

static void fill_format_tables(void) {
    for (uint32_t code = 0; code < 16; code++) {
        for (uint32_t e = 0; e < 255; e++) {
            float scale = from_bits(e ? e << 23 : 1u << 22); /* 2^-127 is subnormal */
            set_nibble(e, code, to_bits(MXFP4_DOUBLED[code % 8] * 0.5f * scale) | code / 8 << 31);
        }
        set_nibble(255, code, 0x7fc00000);
        set_nibble(INT4_TABLE, code, to_bits(INT4_VALUES[code]));
        for (uint32_t top = 0; top < ESCAPED; top++) high_bytes[top][code] = ((top - code % 8) & 127) | code / 8 << 7;
    }
    memset(group_of_nan, 0xff, sizeof group_of_nan);
}

/* The grids of IQ2_XS and IQ3_XXS, which the caller supplies. A register may be loaded around any entry. */
typedef uint64_t grid_entry;
enum { IQ2_GRID = 3, IQ3_GRID = IQ2_GRID + 512, GRIDS_END = IQ3_GRID + 256 + 3 };
static grid_entry grids[GRIDS_END];
static float fp16_values[1 << 16]; /* NaN for those that are not finite */

/* The entries that the four uint16 at `codes` pick with their bits `mask << shift`. Loads bound the lookups, so all
 * four come with one, and the compiler is kept from undoing that. */
ALWAYS_INLINE void find_entries(const grid_entry *grid, const uint8_t *codes, int shift, uint64_t mask,
                                const grid_entry **entries) {
    uint64_t all = read_word(codes) >> shift & mask * 0x0001000100010001;
    UNROLL for (int i = 0; i < 4; i++, all >>= 16) {
        __asm__("" : "+r"(all));
        entries[i] = grid + (i < 3 ? (uint16_t)all : all);
    }
}

static void fill_two_bit_tables(const uint8_t *iq2_grid, const uint8_t *iq3_grid) {
    for (int i = 0; i < 512; i++) grids[IQ2_GRID + i] = read_word(iq2_grid + 8 * i);
    for (int i = 0; i < 256; i++) grids[IQ3_GRID + i] = (uint32_t)read_int32(iq3_grid + 4 * i);
    for (uint32_t bits = 0; bits < 1 << 16; bits++) {
        uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
        float size = (float)(exponent ? fraction + 1024 : 2 * fraction) * from_bits((exponent + 127 - 25) << 23);
        fp16_values[bits] = exponent == 31 ? from_bits(0x7fc00000) : bits >> 15 ? -size : size;
    }
}

/* The bf16 of an escaped group. One that points outside its matrix reads as NaN. */
ALWAYS_INLINE const uint8_t *escaped_group(const matrix *m, const uint8_t *codes) {
    size_t number = (uint32_t)read_int32(codes);
    return number < m->apart_size / BF16_GROUP ? m->apart + number * BF16_GROUP : group_of_nan;
}
