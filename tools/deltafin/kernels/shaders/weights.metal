// Products with weights as they are stored. Ahead of this file, metal.py includes metal_stdlib and defines LANES,
// ROWS, TOKENS, KEY_SLOTS and INT4_VALUES. The top of fused_gemv.c draws each format.
//
// Every multiply-add is an explicit fma, and a sum's order depends on neither the tile nor the grid, so a token's
// result has the same bits alone and among others. A grid's x counts lanes: LANES threads make one simdgroup.

#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#endif
#pragma clang fp contract(off)
using namespace metal;

#ifndef UNROLL
#define UNROLL _Pragma("clang loop unroll(full)")
#endif
#define POSITION uint3 at [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]

struct Row {
  device const uchar* codes;
  device const uchar* scales;
  device const uchar* escapes;  // PACKED only
};

struct Weights {
  device const uchar* data;
  device const uchar* apart;  // what is not in the rows: MXFP4's scales, or PACKED's escaped groups
  uint columns;
  uint row_bytes;
};

inline float from_bf16(ushort bits) { return as_type<float>(uint(bits) << 16); }

inline void eight_floats(device const float* from, thread float* to) {
  const float4 low = *(device const packed_float4*)from, high = *(device const packed_float4*)(from + 4);
  UNROLL for (uint i = 0; i < 4; i++) {
    to[i] = low[i];
    to[i + 4] = high[i];
  }
}

inline uint2 eight_bytes(device const uchar* from) {
  const ushort4 pairs = *(device const packed_ushort4*)from;
  return as_type<uint2>(pairs);
}

inline void eight_signed(uint2 words, thread float* to) {
  UNROLL for (uint i = 0; i < 8; i++) to[i] = float(as_type<char4>(uint(words[i / 4]))[i % 4]);
}

// A row that has so many bytes for each group of 64 columns, and after them all something more for each.
inline Row grouped_row(Weights w, ulong index, uint group_bytes) {
  device const uchar* codes = w.data + index * w.row_bytes;
  return Row{codes, codes + (w.columns + 63) / 64 * group_bytes, w.apart};
}

inline float group_scale(Row r, uint column) { return from_bf16(((device const ushort*)r.scales)[column / 64]); }

// A format gives a weight as code * scale. `eight` decodes eight codes from a column that is a multiple of eight.
// Its loads are of packed types, which are vector loads that need only the even address that every row has.

struct F32 {
  static Row row(Weights w, ulong index) { return Row{w.data + index * w.row_bytes, w.data}; }
  static float scale(Row, uint) { return 1.0f; }
  static float code(Row r, uint column) { return ((device const float*)r.codes)[column]; }
  static void eight(Row r, uint column, thread float* codes) {
    eight_floats((device const float*)r.codes + column, codes);
  }
};

struct BF16 {
  static Row row(Weights w, ulong index) { return Row{w.data + index * w.row_bytes, w.data}; }
  static float scale(Row, uint) { return 1.0f; }
  static float code(Row r, uint column) { return from_bf16(((device const ushort*)r.codes)[column]); }
  static void eight(Row r, uint column, thread float* codes) {
    device const packed_ushort4* p = (device const packed_ushort4*)(r.codes + 2 * column);
    const ushort4 low = p[0], high = p[1];
    UNROLL for (uint i = 0; i < 4; i++) {
      codes[i] = from_bf16(low[i]);
      codes[i + 4] = from_bf16(high[i]);
    }
  }
};

// It gives BF16's codes and scale, and so every product has BF16's bits.
struct PACKED {
  static Row row(Weights w, ulong index) { return grouped_row(w, index, 96); }
  static float scale(Row, uint) { return 1.0f; }
  static uint place(uint column) { return column % 32 / 8 * 16 + column % 64 / 32 * 8 + column % 8; }
  static float joined(uint top, uint nibble, uint low) {
    return from_bf16(ushort((nibble & 8) << 12 | ((top - (nibble & 7)) & 127) << 8 | (low & 255)));
  }
  static Row escaped(Row r, device const uchar* group) {
    const ushort2 number = *(device const packed_ushort2*)group;
    return Row{r.escapes + ulong(as_type<uint>(number)) * 128, r.escapes};
  }
  static float code(Row r, uint column) {
    device const uchar* group = r.codes + column / 64 * 96;
    const uint top = r.scales[column / 64], at = place(column);
    if (top == 128) return BF16::code(escaped(r, group), column % 64);
    return joined(top, uint(group[64 + at % 32]) >> (at / 32 * 4), group[at]);
  }
  static void eight(Row r, uint column, thread float* codes) {
    device const uchar* group = r.codes + column / 64 * 96;
    const uint top = r.scales[column / 64], at = place(column);
    if (top == 128) {
      BF16::eight(escaped(r, group), column % 64, codes);
      return;
    }
    const uint2 lows = eight_bytes(group + at), nibbles = eight_bytes(group + 64 + at % 32);
    UNROLL for (uint i = 0; i < 8; i++) {
      codes[i] = joined(top, nibbles[i / 4] >> (i % 4 * 8 + at / 32 * 4), lows[i / 4] >> (i % 4 * 8));
    }
  }
};

struct INT8 {
  static Row row(Weights w, ulong index) {
    device const uchar* codes = w.data + index * w.row_bytes;
    return Row{codes, codes + w.columns + w.columns % 2};
  }
  static float scale(Row r, uint column) { return group_scale(r, column); }
  static float code(Row r, uint column) { return float(as_type<int8_t>(r.codes[column])); }
  static void eight(Row r, uint column, thread float* codes) { eight_signed(eight_bytes(r.codes + column), codes); }
};

// A group's first 48 codes are its bytes. The other 16 are made of those bytes' two lowest bits.
struct INT6 {
  static Row row(Weights w, ulong index) { return grouped_row(w, index, 48); }
  static float scale(Row r, uint column) { return group_scale(r, column); }
  static uint gathered(uint a, uint b, uint c) {  // in each of four bytes
    return (a & 0x03030303u) << 6 | (b & 0x03030303u) << 4 | (c & 0x03030303u) << 2;
  }
  static float code(Row r, uint column) {
    device const uchar* p = r.codes + column / 64 * 48 + column % 64 % 48;
    return float(as_type<int8_t>(uchar(column % 64 < 48 ? uint(p[0]) : gathered(p[0], p[16], p[32]))));
  }
  static void eight(Row r, uint column, thread float* codes) {
    device const uchar* p = r.codes + column / 64 * 48 + column % 64 % 48;
    uint2 words = eight_bytes(p);
    if (column % 64 >= 48) {
      const uint2 second = eight_bytes(p + 16), third = eight_bytes(p + 32);
      UNROLL for (uint i = 0; i < 2; i++) words[i] = gathered(words[i], second[i], third[i]);
    }
    eight_signed(words, codes);
  }
};

constant float int4_values[16] = {INT4_VALUES};

struct INT4 {
  static Row row(Weights w, ulong index) { return grouped_row(w, index, 32); }
  static float scale(Row r, uint column) { return group_scale(r, column); }
  static float code(Row r, uint column) { return int4_values[(r.codes[column / 2] >> (column % 2 * 4)) & 15]; }
  static void eight(Row r, uint column, thread float* codes) {
    const ushort2 pair = *(device const packed_ushort2*)(r.codes + column / 2);
    UNROLL for (uint i = 0; i < 8; i++) codes[i] = int4_values[(as_type<uint>(pair) >> (4 * i)) & 15];
  }
};

// An MXFP4 code's bits, moved into a half, are its value times 2^-14; the scale makes up for that. Scale bytes
// above 240 (weights beyond 2^113) are damage, like 255, and give NaN.
struct MXFP4 {
  static Row row(Weights w, ulong index) {
    return Row{w.data + index * w.row_bytes, w.apart + index * (w.columns / 32)};
  }
  static float scale(Row r, uint column) {
    const uint exponent = r.scales[column / 32];
    return as_type<float>(exponent > 240 ? 0x7fc00000u : (exponent + 14) << 23);
  }
  static half2 halves(uint nibbles) {  // the codes in bits 0-3 and 16-19
    return as_type<half2>(((nibbles & 0x00070007u) << 9) | ((nibbles & 0x00080008u) << 12));
  }
  static float code(Row r, uint column) { return float(halves(uint(r.codes[column / 2]) >> (column % 2 * 4))[0]); }
  static void eight(Row r, uint column, thread float* codes) {
    const ushort2 pair = *(device const packed_ushort2*)(r.codes + column / 2);
    UNROLL for (uint i = 0; i < 4; i++) {
      const half2 two = halves(as_type<uint>(pair) >> (4 * i));
      codes[i] = float(two[0]);
      codes[i + 4] = float(two[1]);
    }
  }
};

// One product of a batch: out [tokens, outputs] from x [tokens, inputs] and the weights from `first_row` on.
struct Product {
  device float* out;
  device const float* x;
  uint tokens;
  uint inputs;
  uint outputs;
  ulong out_stride;
  ulong x_stride;
  ulong first_row;
};

// out[t, r] = sum over c of x[t, c] * W[r, c]. A simdgroup takes ROWS rows and TILE tokens, and decodes each weight
// once for all of them. A lane takes 16 columns in every 512, which share a scale: it chains their products, and
// adds the chain times the scale to its sum. simd_sum then adds the lanes.
template <typename F, uint TILE>
inline void multiply(Product p, Weights w, uint3 at, uint lane) {
  static_assert(ROWS == 4, "the rows' sums cross the lanes as one float4");
  const uint top = at.x / LANES * ROWS, first_token = at.y * TILE;
  if (top >= p.outputs) return;

  // A tile that overhangs repeats the last row or token, so that the loop needs no test.
  Row rows[ROWS];
  device const float* x[TILE];
  UNROLL for (uint r = 0; r < ROWS; r++) rows[r] = F::row(w, p.first_row + min(top + r, p.outputs - 1));
  UNROLL for (uint t = 0; t < TILE; t++) x[t] = p.x + min(first_token + t, p.tokens - 1) * p.x_stride;

  float sums[TILE][ROWS] = {};
  uint column = 16 * lane;
  for (; column + 16 <= p.inputs; column += 16 * LANES) {
    float chains[TILE][ROWS] = {};
    UNROLL for (uint part = 0; part < 16; part += 8) {
      float inputs[TILE][8];
      UNROLL for (uint t = 0; t < TILE; t++) eight_floats(x[t] + column + part, inputs[t]);
      UNROLL for (uint r = 0; r < ROWS; r++) {
        float codes[8];
        F::eight(rows[r], column + part, codes);
        UNROLL for (uint t = 0; t < TILE; t++) {
          UNROLL for (uint i = 0; i < 8; i++) chains[t][r] = fma(codes[i], inputs[t][i], chains[t][r]);
        }
      }
    }
    UNROLL for (uint r = 0; r < ROWS; r++) {
      const float scale = F::scale(rows[r], column);
      UNROLL for (uint t = 0; t < TILE; t++) sums[t][r] = fma(chains[t][r], scale, sums[t][r]);
    }
  }
  if (column < p.inputs) {  // the lane that holds a row's short last piece
    UNROLL for (uint r = 0; r < ROWS; r++) {
      UNROLL for (uint t = 0; t < TILE; t++) {
        float chain = 0.0f;
        for (uint c = column; c < p.inputs; c++) chain = fma(F::code(rows[r], c), x[t][c], chain);
        sums[t][r] = fma(chain, F::scale(rows[r], column), sums[t][r]);
      }
    }
  }

  UNROLL for (uint t = 0; t < TILE; t++) {
    const float4 totals = simd_sum(float4(sums[t][0], sums[t][1], sums[t][2], sums[t][3]));
    if (lane < ROWS && top + lane < p.outputs && first_token + t < p.tokens) {
      p.out[(first_token + t) * p.out_stride + top + lane] = totals[lane];
    }
  }
}

// out[t, c] = sum over r of x[t, r] * W[r, c]. A thread takes one column and TOKENS tokens. Runs of 64 rows are
// summed apart, to keep a long context's rounding small; zeros at the end of x change no bit.
template <typename F>
inline void combine(Product p, Weights w, uint3 at, uint) {
  const uint column = at.x, first_token = at.y * TOKENS;
  if (column >= p.outputs) return;
  device const float* x[TOKENS];
  UNROLL for (uint t = 0; t < TOKENS; t++) x[t] = p.x + min(first_token + t, p.tokens - 1) * p.x_stride;

  float sums[TOKENS] = {};
  for (uint start = 0; start < p.inputs; start += 64) {
    float chains[TOKENS] = {};
    for (uint r = start; r < min(start + 64, p.inputs); r++) {
      const Row row = F::row(w, p.first_row + r);
      const float weight = F::code(row, column) * F::scale(row, column);
      UNROLL for (uint t = 0; t < TOKENS; t++) chains[t] = fma(x[t][r], weight, chains[t]);
    }
    UNROLL for (uint t = 0; t < TOKENS; t++) sums[t] += chains[t];
  }
  UNROLL for (uint t = 0; t < TOKENS; t++) {
    if (first_token + t < p.tokens) p.out[(first_token + t) * p.out_stride + column] = sums[t];
  }
}

// torch binds a Python int as 64 bits. Sizes are narrowed at once, because 64-bit arithmetic is slow on this GPU.
#define WEIGHT_PARAMETERS \
  device const uchar* data, device const uchar* apart, constant long& columns, constant long& row_bytes
#define WEIGHTS Weights{data, apart, uint(columns), uint(row_bytes)}

#define PRODUCT_KERNEL(name, ...)                                                                                    \
  kernel void name(device float* out, device const float* x, constant long& tokens, constant long& inputs,           \
                   constant long& outputs, constant long& out_stride, constant long& x_stride,                       \
                   constant long& out_step, constant long& x_step, constant long& row_step, WEIGHT_PARAMETERS,       \
                   POSITION) {                                                                                       \
    const long batch = at.z;                                                                                         \
    const Product p = {out + batch * out_step, x + batch * x_step, uint(tokens), uint(inputs), uint(outputs),        \
                       ulong(out_stride), ulong(x_stride), ulong(batch * row_step)};                                 \
    __VA_ARGS__(p, WEIGHTS, at, lane);                                                                               \
  }

// Rows of weights as fp16, for K3_APPROX.
#define EXPAND_KERNEL(name, F)                                                                                       \
  kernel void name(device half* out, constant long& rows, WEIGHT_PARAMETERS, POSITION) {                             \
    if (at.x >= uint(columns) || at.y >= uint(rows)) return;                                                         \
    const Row row = F::row(WEIGHTS, at.y);                                                                           \
    out[at.y * columns + at.x] = half(F::code(row, at.x) * F::scale(row, at.x));                                     \
  }

#define MATMUL_KERNELS(name, F)                 \
  PRODUCT_KERNEL(matvec_##name, multiply<F, 1>) \
  PRODUCT_KERNEL(matmul_##name, multiply<F, TOKENS>)
#define SPINE_KERNELS(name, F)               \
  MATMUL_KERNELS(name, F)                    \
  PRODUCT_KERNEL(combine_##name, combine<F>) \
  EXPAND_KERNEL(expand_##name, F)

// The table of formats. F32 holds attention's latents, and MXFP4 the experts.
SPINE_KERNELS(bf16, BF16)
SPINE_KERNELS(packed, PACKED)
SPINE_KERNELS(int8, INT8)
SPINE_KERNELS(int6, INT6)
SPINE_KERNELS(int4, INT4)
MATMUL_KERNELS(f32, F32)
PRODUCT_KERNEL(combine_f32, combine<F32>)
MATMUL_KERNELS(mxfp4, MXFP4)
EXPAND_KERNEL(expand_mxfp4, MXFP4)
