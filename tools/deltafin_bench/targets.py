"""What each ratio divides, and the least that it should be. More is better, except where a target is the most."""

from typing import NamedTuple


class Target(NamedTuple):
    meaning: str
    value: float | None = None
    is_most: bool = False


_ROUNDED = ("mxfp4", "int8", "int6", "int4")
_FORMATS = (*_ROUNDED, "bf16", "packed")
_KERNELS = {
    "t1_of_read": "one-token kernel / memory read rate",
    "t8_of_fma": "8-token kernel / FMA peak",
    "t64_of_fma": "64-token kernel / FMA peak",
}
_LEAST_OF_KERNELS = {
    "mxfp4_t1_of_read": 0.70,
    **dict.fromkeys(("int8_t1_of_read", "bf16_t1_of_read"), 0.85),
    **dict.fromkeys(("mxfp4_t8_of_fma", "int8_t8_of_fma"), 0.65),
    **dict.fromkeys(("mxfp4_t64_of_fma", "int8_t64_of_fma"), 0.60),
    **dict.fromkeys(("approx_mxfp4_t64_of_fma", "approx_int8_t64_of_fma"), 2.6),
}
TARGETS = {
    **{
        f"{stored}_{ending}": Target(meaning, _LEAST_OF_KERNELS.get(f"{stored}_{ending}"))
        for ending, meaning in _KERNELS.items()
        for stored in _FORMATS
    },
    **{
        f"approx_{stored}_{ending}": Target(f"integer {meaning}", _LEAST_OF_KERNELS.get(f"approx_{stored}_{ending}"))
        for ending, meaning in _KERNELS.items()
        for stored in _ROUNDED
    },
    **{
        f"{prefix}{stored}_t{tokens}_of_fma": Target(f"{kind}{tokens}-token kernel / FMA peak")
        for prefix, kind in (("", ""), ("approx_", "integer "))
        for stored, counts in (("mxfp4", (2, 4, 16)), ("int8", (2, 4, 16, 384)), ("expert", (36,)))
        for tokens in counts
    },
    "attention_of_fma": Target("attention on latents, 16 tokens at position 1,024 / FMA peak"),
    "kda_of_fma": Target("the KDA recurrence, 64 tokens / FMA peak"),
    **{f"gpu_{stored}_t1_of_read": Target("one-token kernel / the GPU's read rate", 0.75) for stored in _FORMATS},
    "gpu_prefill_of_cpu": Target("speed of 2,048 tokens, on the GPU / on the CPU"),
    "gpu_approx_prefill_of_cpu": Target("the same with K3_APPROX on the GPU"),
    "download_of_400_mb_s": Target("hashed download from the stand-in / 400 MB/s", 1.0),
    "uneven_download_of_even": Target("download rate, 1 connection of 12 at a tenth / none", 0.85),
    "resident_decode_of_floor": Target("matmuls alone / whole token, in RAM", 0.92),
    "prefill_of_floor": Target("matmuls and attention / whole time, 2,048 tokens", 0.96),
    "approx_prefill_of_floor": Target("the same with K3_APPROX", 0.92),
    "approx_prefill_of_one_thread": Target("speed of 1,024 tokens with K3_APPROX, 2 threads / 1", 1.9),
    "approx_prefill_of_exact": Target("speed of a 256-token prompt, K3_APPROX on / off", 2.0),
    "approx_decode_of_exact": Target("decode speed in RAM, K3_APPROX on / off"),
    "tower_of_prefill": Target("the tower's time / its picture's prefill; less is better", 0.1, is_most=True),
    "streamed_decode_of_disk": Target("bare reads / whole token, streamed", 0.92),
    # These three ask for about two thirds of the gain that the slice's bytes allow, which is 1.25, 1.23 and 1.49.
    "packed_decode_of_bf16": Target("speed / that spine's, streamed", 1.18),
    "int6_decode_of_int8": Target("speed / that spine's, streamed", 1.15),
    "int4_decode_of_int8": Target("speed / that spine's, streamed", 1.32),
    "two_bit_decode_of_mxfp4": Target("decode speed, the spine pinned and the experts read at 1 GB/s", 1.5),
    "prefetch_of_plain": Target("speed, K3_PREFETCH on / off"),
    "replayed_drafts_of_plain": Target("speed, perfect drafts (an upper bound)", 1.8),
    "always_wrong_drafts_of_plain": Target("speed, drafts that are all wrong", 0.97),
    "model_drafts_of_plain": Target("speed at full size, guesses at the published acceptance", 1.5),
    "wrong_model_drafts_of_plain": Target("speed at full size, the drafter's guesses all wrong", 0.97),
    "two_machines_of_one": Target("decode speed, with equally slow drives", 1.55),
    "four_machines_of_one": Target("decode speed, with equally slow drives", 2.3),
    "long_decode_of_short": Target("decode speed, long / short context"),
    "long_prefill_of_short": Target("prefill speed, long / short context"),
    "long_sparse_attention_of_short": Target("K3.1's attention speed, long / short context"),
    "second_turn_reused_of_prompt": Target("tokens restored / tokens in the prompt", 0.95),
    "second_turn_of_cold": Target("time to the first token, at these two lengths", 10.0),
    "batch8_of_single": Target("tokens a second, 8 replies together / 1", 2.2),
    "batch_scoring_of_single": Target("bytes to score 16 prompts, one by one / together", 3.5),
    "decode_of_llama": Target("speed / llama.cpp's, in RAM", 1.4),
    "approx_decode_of_llama": Target("speed with K3_APPROX / llama.cpp's, in RAM", 1.4),
    "prefill_of_llama": Target("speed / llama.cpp's, in RAM", 1.4),
    "long_prefill_of_llama": Target("speed / llama.cpp's, 2,048 tokens", 2.6),
    "approx_long_prefill_of_llama": Target("speed with K3_APPROX / llama.cpp's, 2,048 tokens; target for VNNI", 6.5),
    "limited_decode_of_llama": Target("speed / llama.cpp's, in half the memory", 4.0),
    "two_bit_t1_of_ggml": Target("one token by IQ2_XS, speed with K3_APPROX / ggml's", 1.3),
    "exact_two_bit_t1_of_ggml": Target("the same without K3_APPROX", 0.8),
}
# With AVX2, decoding MXFP4 is bound by arithmetic, and an integer dot product takes three instructions.
_ON_AVX2 = {"mxfp4_t1_of_read": 0.50, "decode_of_llama": 1.0, "approx_prefill_of_exact": 1.4}
_NEED_VNNI = {"approx_mxfp4_t64_of_fma", "approx_int8_t64_of_fma", "approx_long_prefill_of_llama"}
_ON_GPU = {"streamed_decode_of_disk": 0.85}


def values(kernel: str, on_gpu: bool, has_vnni: bool = False) -> dict[str, float]:
    general = {name: target.value for name, target in TARGETS.items() if target.value is not None}
    general = {name: value for name, value in general.items() if has_vnni or name not in _NEED_VNNI}
    return general | (_ON_AVX2 if kernel == "avx2" else {}) | (_ON_GPU if on_gpu else {})
