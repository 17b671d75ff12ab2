/* Every operation, compiled once for each instruction set. */

#include "lanes.h"
#include "decode.h"
#include "two_bit.h"
#include "matmul.h"
#include "integer.h"
#include "two_bit_matmul.h"
#include "rowwise.h"
#include "kda.h"
#include "attention.h"
#include "indexer.h"
#include "tower.h"
#include "encode.h"
#include "ceilings.h"

static const kernel ISA(operations) = {
    .multiply = run_matmul,
    .multiply_integers = run_integer_matmul,
    .multiply_two_bit = run_two_bit_matmul,
    .has_fast_dots = FAST_DOTS,
    .attend = run_attention,
    .index = run_index,
    .attend_fully = run_full_attention,
    .encode = encode_rows,
    .unpack = unpack_rows,
    .situ = situ_task,
    .sigmoid = sigmoid_task,
    .row_sum = row_sum_task,
    .softmax = softmax_task,
    .rms_norm = rms_norm_task,
    .weighted_sum = weighted_sum_task,
    .conv = conv_task,
    .kda = kda_task,
    .gelu_tanh = gelu_tanh_task,
    .gelu_erf = gelu_erf_task,
    .read_memory = read_memory_task,
    .burn_fma = burn_fma_task,
    .burn_lanes = BURN_REGS * WIDTH,
};

#undef ISA
#undef TARGET
#undef WIDTH
#undef DIRECT_TOKENS
#undef DIRECT_ROWS
#undef DIRECT_PARTS
#undef STREAM_TOKENS
#undef TWICE_TOKENS
#undef PANEL_ROWS
#undef PANEL_TOKENS
#undef OUTER_ROWS
#undef UNSIGNED_DOTS
#undef FAST_DOTS
