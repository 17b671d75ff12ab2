/* The operations are written once and compiled for each instruction set, so each name they define takes that set's
 * suffix. A name missing here fails to compile, as a redefinition. */

#define PARTS (LANES / WIDTH)
#define INLINE ALWAYS_INLINE TARGET
#define FUNCTION static __attribute__((noinline)) TARGET

/* scalar.h and its like */
#define reg ISA(reg)
#define vec ISA(vec)
#define splat ISA(splat)
#define load ISA(load)
#define store ISA(store)
#define if_less ISA(if_less)
#define bits_to_exponent ISA(bits_to_exponent)
#define fused ISA(fused)
#define add_sums ISA(add_sums)
#define decode_bf16 ISA(decode_bf16)
#define decode_int8 ISA(decode_int8)
#define decode_mxfp4 ISA(decode_mxfp4)

/* lanes.h */
#define load_some ISA(load_some)
#define store_some ISA(store_some)
#define first_lane ISA(first_lane)
#define clear ISA(clear)
#define sum_of ISA(sum_of)
#define plain_sum ISA(plain_sum)
#define sum_of_squares ISA(sum_of_squares)
#define clamp ISA(clamp)
#define two_to_the ISA(two_to_the)
#define reduced_expm1 ISA(reduced_expm1)
#define exp_of ISA(exp_of)
#define exp_of_one ISA(exp_of_one)
#define sigmoid_of ISA(sigmoid_of)
#define tanh_of ISA(tanh_of)

/* decode.h */
#define placement ISA(placement)
#define place_pair ISA(place_pair)
#define decode_reg ISA(decode_reg)
#define decode_pair ISA(decode_pair)
#define decode_groups ISA(decode_groups)
#define decode_whole_groups ISA(decode_whole_groups)
#define decode_row ISA(decode_row)
#define prefetch_row ISA(prefetch_row)
#define pack_pair ISA(pack_pair)
#define pack_row ISA(pack_row)

/* matmul.h */
#define goes_direct ISA(goes_direct)
#define pack_task ISA(pack_task)
#define direct_products ISA(direct_products)
#define direct_group ISA(direct_group)
#define direct_tiles ISA(direct_tiles)
#define panel_tile ISA(panel_tile)
#define panel_tile_of ISA(panel_tile_of)
#define panel_task ISA(panel_task)
#define multiply_block ISA(multiply_block)
#define run_matmul ISA(run_matmul)

/* rowwise.h */
#define situ_task ISA(situ_task)
#define sigmoid_task ISA(sigmoid_task)
#define row_sum_task ISA(row_sum_task)
#define softmax_task ISA(softmax_task)
#define rms_norm_task ISA(rms_norm_task)
#define combine ISA(combine)
#define weighted_sum_task ISA(weighted_sum_task)
#define conv_task ISA(conv_task)

/* kda.h */
#define kda_token ISA(kda_token)
#define unit_length ISA(unit_length)
#define prepare_token ISA(prepare_token)
#define advance_rows ISA(advance_rows)
#define kda_task ISA(kda_task)

/* attention.h */
#define spans_for ISA(spans_for)
#define partial_at ISA(partial_at)
#define absorbed_stride ISA(absorbed_stride)
#define query_at ISA(query_at)
#define absorb_rows ISA(absorb_rows)
#define absorb_task ISA(absorb_task)
#define outer_product ISA(outer_product)
#define running_softmax ISA(running_softmax)
#define weigh_block ISA(weigh_block)
#define gather_queries ISA(gather_queries)
#define attend_span ISA(attend_span)
#define attend_task ISA(attend_task)
#define join_spans ISA(join_spans)
#define project_task ISA(project_task)
#define run_attention ISA(run_attention)

/* indexer.h */
#define index_task ISA(index_task)
#define run_index ISA(run_index)

/* quantize.h */
#define quantize_group ISA(quantize_group)
#define quantize_rows ISA(quantize_rows)

/* ceilings.h */
#define consume ISA(consume)
#define read_streams ISA(read_streams)
#define read_memory_task ISA(read_memory_task)
#define burn_fma_task ISA(burn_fma_task)
