"""Recognising downloads that are not in Kimi K3's released format, so that the refusal can say what they are."""

import contextlib
import re
from pathlib import Path
from typing import Any

from deltafin.errors import DeltafinError

_MODEL_TYPES = ("kimi_k3", "kimi_k31", "kimi_linear", None)  # the third is K3's text model, saved by itself
_NVFP4 = "an NVFP4 build, which is for NVIDIA's engines"
_GGUF = "a GGUF build, which is for llama.cpp"


def refuse_foreign_config(document: dict[str, Any], origin: object) -> None:
    text = document.get("text_config")
    for part in (document, text if isinstance(text, dict) else {}):
        if kind := _other_quantization(part):
            raise _refusal(f"{origin} belongs to {kind}")
    model_type = document.get("model_type")
    if model_type == "kimi_linear" and "attn_res_block_size" not in document:
        raise _refusal(f"{origin} belongs to Kimi Linear, an earlier model with other layers")
    if model_type not in _MODEL_TYPES:
        raise _refusal(f"{origin} belongs to a model of type {model_type!a:.60}")


def refuse_nvfp4_files(folder: Path) -> None:
    """NVIDIA's quantizer may describe its work in a file of its own, and leave config.json as it was."""
    with contextlib.suppress(OSError), open(folder / "hf_quant_config.json", "rb") as file:
        if b"nvfp4" in file.read(1 << 20).lower():
            raise _refusal(f"{folder} is {_NVFP4}")


def refuse_gguf_files(path: Path) -> None:
    """`path` is a file, or a folder that lacks K3's files. A GGUF repository has a subfolder for each precision."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                found = file.read(4) == b"GGUF"
        else:
            found = any(path.glob("*.gguf")) or any(path.glob("*/*.gguf"))
        if found:
            raise _refusal(f"{path} is {_GGUF}")


def refuse_gguf_address(url: str) -> None:
    """`url` is a source that lacks K3's files. A plain server cannot be listed, so only its name can tell."""
    if re.search(r"\bgguf\b", url.replace("_", "-"), re.IGNORECASE):
        raise _refusal(f"{url} is, by its name, {_GGUF}")


def _other_quantization(part: dict[str, Any]) -> str | None:
    described = part.get("quantization_config")
    described = described if isinstance(described, dict) else {}
    method, stored_as = described.get("quant_method"), described.get("format")
    if isinstance(part.get("quantization"), dict) or (method is None and {"bits", "group_size"} <= set(described)):
        return "an MLX build, which is for mlx-lm"
    labels = [method, stored_as, described.get("quant_algo"), described.get("quantized_layers")]
    if "nvfp4" in repr(labels).lower():
        return _NVFP4
    if method not in (None, "compressed-tensors"):
        return f"a build that was quantized with {method!a:.40}"
    return None


def _refusal(what_it_is: str) -> DeltafinError:
    return DeltafinError(
        f"{what_it_is}; Deltafin needs Kimi K3 or K3.1 in Moonshot's own format (safetensors with MXFP4 experts), "
        "such as moonshotai/Kimi-K3."
    )
