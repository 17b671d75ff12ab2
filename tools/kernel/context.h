/* A context: an instruction set, a pool and scratch memory. And the jobs that it hands to the pool. */

enum {
    RUN = 256,          /* floats in a unit of elementwise work */
    EXP_COST = 20,      /* in multiply-adds */
    TOKEN_BLOCK = 96,   /* the most tokens multiplied at once */
    KDA_VECTORS = 5,    /* q, k, v, the decay and the output */
    KDA_TOKENS = 8,     /* whose vectors are prepared together */
    READ_PAGE = 32768,  /* bytes in a unit of the memory ceiling */
    BURN_STEPS = 16384, /* FMAs on each register in a unit of the arithmetic ceiling */
};

typedef struct {
    float *memory;
    size_t floats;
} scratch;

typedef struct {
    float *memory;
    size_t stride;
} per_worker;

typedef struct {
    const struct kernel *kernel;
    int approx, fast_dots;       /* integer dot products, and by an instruction made for them */
    scratch packed, shared, own; /* a matmul's activations; results between two steps; a part for each worker */
    pool pool;
} context;

typedef struct {
    const matrix *weights;
    const float *x;
    float *packed, *out;
    size_t x_stride, out_stride, tokens;
} matmul_job;

ALWAYS_INLINE size_t packed_floats(size_t tokens, size_t columns) {
    return round_up(tokens, 2) * round_up(columns, SLAB);
}

typedef struct {
    size_t group, end;
    ptrdiff_t ahead; /* bytes from these weights to those to fetch meanwhile, which may lie before them */
    const float *x;
} sweep;

enum { DOT_BLOCK = 32 }; /* activations that share a scale in an integer dot product */

typedef struct {
    int8_t codes[DOT_BLOCK];
    float scale;
    uint32_t start; /* of the dot product: it undoes the weights' bias, or what taking the signs adds */
} quantized;

/* On x86 without VNNI, MXFP4's dot product is summed as two 16-bit halves, each of which takes two of every four codes.
 * They may wrap on the way, but each begins with its own half of `start`, and so ends within 16 * 12 * 128. */
ALWAYS_INLINE int sums_halves(int largest, int fast) { return largest <= 12 && !fast; }

typedef struct {
    const matrix *weights;
    const float *x;
    quantized *blocks;
    float *out;
    size_t x_stride, out_stride, tokens;
    int fast;
} integer_job;

/* A slab of a 2-bit row, looked up. Word i of codes[4 b + j] has columns 16 i + 4 j to 16 i + 4 j + 3 of block b. */
typedef struct {
    int8_t codes[SLAB / GROUP][4 * LANES];
    float scales[SLAB / IQ_BLOCK][LANES];
} ALIGNED looked_up;

/* A token's activations for one such block. They lie alike, and are rounded as a `quantized` is. */
typedef struct {
    int8_t codes[4][4 * LANES];
    float scales[LANES];
    uint32_t starts[LANES];
} lane_block;

typedef struct {
    const matrix *weights;
    const float *x;
    float *packed, *out;
    size_t x_stride, out_stride, tokens;
    enum { EXACTLY, BY_INTEGERS, BY_FAST_DOTS } way;
} two_bit_job;

typedef struct {
    stored_row at, later; /* in the tile's first row: what to multiply, and what to fetch meanwhile */
    size_t stride, scale_stride, groups;
} tile_stripe;

typedef struct {
    const float *a, *b;
    float *out;
    size_t n, terms;
    float p, q;
} rows_job;

typedef struct {
    const float *x, *weight;
    float *out;
    size_t tokens, channels, width;
    per_worker own;
} conv_job;

typedef struct {
    const float *q, *k, *v, *g, *beta, *a_log, *dt_bias, *state;
    float *new_state, *out;
    size_t tokens, heads, dim;
    float lower_bound;
    per_worker own;
} kda_job;

typedef struct {
    matrix kv_b;
    const float *q, *latents;
    float *out;
    size_t tokens, past, heads, nope, rope, value, rank; /* past: positions before the first token */
    float scale;
    size_t padded_rank, spans; /* spans: as many as the last token has */
    float *absorbed;           /* [heads, tokens, padded_rank], in decoded order */
    float *partial;            /* [tokens, spans, heads, rank + 2]: weighted latents, largest score, total weight */
    per_worker own;
} attention_job;

enum { INDEX_RUN = 1024 }; /* positions in one unit of an index job */

typedef struct {
    const float *q, *weights, *keys;
    float *out;
    size_t tokens, positions, heads, dim, stride;
    per_worker own;
} index_job;

enum { QUERY_RUN = 48 }; /* queries in one unit of full attention: whole tiles on every instruction set */

typedef struct {
    const float *q, *k, *v;
    float *out;
    size_t queries, positions, dim, k_stride, v_stride;
    float scale;
    per_worker own;
} full_attention_job;

typedef struct {
    const uint8_t *data;
    int streams;
    size_t ahead;
} ceiling_job;

typedef int matmul(context *, const matrix *, const float *, size_t, size_t, float *, size_t);

typedef struct kernel {
    matmul *multiply, *multiply_integers, *multiply_two_bit;
    int (*has_fast_dots)(void);
    int (*attend)(context *, attention_job);
    int (*index)(context *, index_job);
    int (*attend_fully)(context *, full_attention_job);
    size_t (*encode)(int, const uint8_t *, size_t, size_t, uint8_t *);
    void (*unpack)(const matrix *, uint8_t *);
    task *situ, *sigmoid, *row_sum, *softmax, *rms_norm, *weighted_sum, *conv, *kda, *gelu_tanh, *gelu_erf;
    task *read_memory, *burn_fma;
    int burn_lanes;
} kernel;

static void release(scratch *s) {
    free(s->memory);
    *s = (scratch){0};
}

/* At least `floats` of aligned memory, or NULL. It is kept for the next call; its contents are not. */
static float *reserve(scratch *s, size_t floats) {
    if (s->memory && floats <= s->floats) return s->memory;
    release(s);
    void *memory;
    if (posix_memalign(&memory, 4096, (floats ? floats : 1) * sizeof(float))) return NULL;
    *s = (scratch){memory, floats};
    return memory;
}

static per_worker reserve_each(context *c, size_t floats) {
    size_t stride = round_up(floats, 32); /* Apple's cache lines are 128 bytes */
    return (per_worker){reserve(&c->own, stride * c->pool.threads), stride};
}

ALWAYS_INLINE float *part_for(per_worker own, int worker) { return own.memory + own.stride * worker; }

/* Blocks of about equal size, so that the last is not a sliver that pays for decoding the weights again. */
static size_t next_token_block(size_t left, size_t most) {
    return least(left, round_up(ceil_div(left, ceil_div(left, most)), 4));
}
