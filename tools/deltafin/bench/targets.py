"""What each ratio divides, and the least that it should be. For all of them, more is better."""

from typing import NamedTuple


class Target(NamedTuple):
    meaning: str
    least: float | None = None


TARGETS = {
    "mxfp4_t1_of_read": Target("one-token kernel / memory read rate", 0.80),
    "int8_t1_of_read": Target("one-token kernel / memory read rate", 0.85),
    "bf16_t1_of_read": Target("one-token kernel / memory read rate", 0.85),
    **{f"{stored}_t8_of_fma": Target("8-token kernel / FMA peak") for stored in ("mxfp4", "int8", "bf16")},
    "mxfp4_t64_of_fma": Target("64-token kernel / FMA peak", 0.60),
    "int8_t64_of_fma": Target("64-token kernel / FMA peak", 0.60),
    "bf16_t64_of_fma": Target("64-token kernel / FMA peak"),
    **{
        f"gpu_{stored}_t1_of_read": Target("one-token kernel / the GPU's read rate", 0.75)
        for stored in ("mxfp4", "int8", "bf16")
    },
    "download_of_400_mb_s": Target("hashed download from the stand-in / 400 MB/s", 1.0),
    "uneven_download_of_even": Target("download rate, 1 connection of 12 at a tenth / none", 0.85),
    "resident_decode_of_floor": Target("matmuls alone / whole token, in RAM", 0.85),
    "streamed_decode_of_disk": Target("bare reads / whole token, streamed", 0.87),
    "prefetch_of_plain": Target("speed, K3_PREFETCH on / off"),
    "replayed_drafts_of_plain": Target("speed, perfect drafts (an upper bound)", 1.8),
    "always_wrong_drafts_of_plain": Target("speed, drafts that are all wrong", 0.97),
    "long_decode_of_short": Target("decode speed, long / short context"),
    "long_prefill_of_short": Target("prefill speed, long / short context"),
    "long_sparse_attention_of_short": Target("K3.1's attention speed, long / short context"),
    "second_turn_of_cold": Target("first token, so many times sooner", 10.0),
    "batch8_of_single": Target("tokens a second, 8 replies together / 1", 2.2),
    "batch_scoring_of_single": Target("bytes to score 16 prompts, one by one / together", 3.5),
    "decode_of_llama": Target("speed / llama.cpp's, in RAM", 1.1),
    "prefill_of_llama": Target("speed / llama.cpp's, in RAM", 1.4),
    "limited_decode_of_llama": Target("speed / llama.cpp's, in half the memory", 2.0),
}
_ON_AVX2 = {"mxfp4_t1_of_read": 0.45, "decode_of_llama": 1.0}  # there, decoding MXFP4 is bound by arithmetic
_ON_GPU = {"streamed_decode_of_disk": 0.85}


def least_values(kernel: str, on_gpu: bool) -> dict[str, float]:
    general = {name: target.least for name, target in TARGETS.items() if target.least is not None}
    return general | (_ON_AVX2 if kernel == "avx2" else {}) | (_ON_GPU if on_gpu else {})
