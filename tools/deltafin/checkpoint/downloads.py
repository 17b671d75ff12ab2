"""What download tools leave in a folder: where the files came from, and signs of a partial or foreign one."""

import contextlib
import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import NVFP4_BUILD, ModelConfig, foreign_checkpoint
from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.releases import RELEASES
from deltafin.console import ranges
from deltafin.errors import DeltafinError
from deltafin.settings import command_line

LFS_POINTER_START = b"version https://git-lfs."
MAX_LFS_POINTER_BYTES = 1024
# aria2, axel and lftp give a file its full size at once, and keep one of these beside it until they have filled it.
_PROGRESS_ENDINGS = (".aria2", ".st", ".lftp-pget-status")
# Browsers and torrent clients write under such a name, and rename the file at the end.
_PARTIAL_ENDINGS = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".!qB")
_NOTES_FOLDER = ".cache/huggingface/download"  # `hf download --local-dir` notes each file's commit and hash here
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_MOST_NAMED = 12
_REPLACES = "which deletes any installed experts that these lossy ones replace"
_GGUF_BUILD = "a GGUF build, of which Deltafin uses only the 2-bit experts, with Moonshot's spine"


def find_snapshot(folder: Path) -> Path:
    """`folder` itself or, given a model's folder in the Hugging Face cache, its current snapshot."""
    if (folder / "config.json").exists():
        return folder
    snapshots = [path.name for path in folder.glob("snapshots/[!.]*")]
    with contextlib.suppress(OSError, ValueError):
        main = (folder / "refs" / "main").read_text().strip()
        snapshots = [main] if main in snapshots else snapshots
    if len(snapshots) > 1:
        raise DeltafinError(f"{folder} holds several revisions; give one of the folders in {folder / 'snapshots'}.")
    return folder / "snapshots" / snapshots[0] if snapshots else folder


def cached_repository(folder: Path) -> str | None:
    """`org/name`, if the folder is a snapshot in the Hugging Face cache."""
    found = re.fullmatch(r"models--([\w.-]+?)--([\w.-]+)", folder.parent.parent.name)
    return f"{found[1]}/{found[2]}" if found and folder.parent.name == "snapshots" else None


def revision(folder: Path) -> str | None:
    return _first_hash([folder.name, *_notes(folder / "config.json")[:1]], digits=40)


def published_sha256(path: Path) -> str | None:
    """The cache names a blob by its sha256, and `hf download --local-dir` notes it beside the files."""
    blob = [os.path.basename(os.readlink(path))] if path.is_symlink() else []
    return _first_hash(blob + _notes(path)[1:2], digits=64)


def stamps(folder: Path, names: Iterable[str]) -> list[tuple[int, int, int]]:
    """Each resolved file's size, inode and modification time."""
    stats = [(folder / name).stat() for name in names]
    return [(stat.st_size, stat.st_ino, stat.st_mtime_ns) for stat in stats]


def require_files(config: ModelConfig, folder: Path, names: Collection[str]) -> None:
    """Refuse unless every one of `names` is there, as far as can be told without reading weights."""
    beside = set(os.listdir(folder))
    sizes = {name: (folder / name).stat().st_size for name in names if (folder / name).exists()}
    for name in names:
        endings = _PROGRESS_ENDINGS if sizes.get(name) else _PROGRESS_ENDINGS + _PARTIAL_ENDINGS
        if sign := next((name + ending for ending in endings if name + ending in beside), None):
            raise DeltafinError(
                f"The download in {folder} is unfinished, as {sign} shows; let it finish, "
                "or run the same download command again."
            )
    refuse_lfs_pointers(folder, sizes)
    if missing := [name for name in names if name not in sizes]:
        raise incomplete(config, folder, missing, "missing")


def refuse_lfs_pointers(folder: Path, names: Iterable[str]) -> None:
    if pointers := [name for name in names if _is_lfs_pointer(folder / name)]:
        raise DeltafinError(
            f"{folder} holds git-lfs pointers in place of {_listed(pointers)}; install git-lfs, then run "
            f"`cd {shlex.quote(str(folder))} && git lfs install --local && git lfs pull`."
        )


def refuse_nvfp4_files(folder: Path) -> None:
    """NVIDIA's quantizer may describe its work in a file of its own, and leave config.json as it was."""
    with contextlib.suppress(OSError), open(folder / "hf_quant_config.json", "rb") as file:
        if b"nvfp4" in file.read(1 << 20).lower():
            raise foreign_checkpoint(f"{folder} is {NVFP4_BUILD}")


def refuse_gguf_files(path: Path) -> None:
    """`path` is a file, or a folder that lacks K3's files. A GGUF repository has a subfolder for each precision."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                found = file.read(4) == b"GGUF"
        else:
            found = any(path.glob("*.gguf")) or any(path.glob("*/*.gguf"))
        if found:
            command = f"{command_line('setup')} --two-bit-from {shlex.quote(str(path))}"
            raise DeltafinError(
                f"{path} is {_GGUF_BUILD}; run `{command}`, {_REPLACES}, and afterwards leave out --model."
            )


def refuse_gguf_address(url: str) -> None:
    """`url` is a source that lacks K3's files. A plain server cannot be listed, so only its name can tell."""
    if re.search(r"\bgguf\b", url.replace("_", "-"), re.IGNORECASE):
        raise DeltafinError(
            f"{url} is, by its name, {_GGUF_BUILD}; set K3_HF_PATH to {RELEASES['k3'].path}, "
            f"and run `{command_line('setup')} --two-bit`, {_REPLACES}."
        )


def incomplete(config: ModelConfig, folder: Path, names: Sequence[str], state: str) -> DeltafinError:
    """The error that names every file in `state`, with a command that fetches them."""
    cached, release = cached_repository(folder), RELEASES[config.release]
    words = ["hf", "download", cached or release.repository]
    if state != "missing":
        words += [*names, "--force-download"]
    elif len(names) <= _MOST_NAMED:  # with no names, it fetches whatever is missing
        words += names
    words += ["--revision", revision(folder) or release.revision]
    words += ["--cache-dir", str(folder.parents[2])] if cached else ["--local-dir", str(folder)]
    doubt = "" if cached else " (change the repository and the revision if the other files came from elsewhere)"
    return DeltafinError(
        f"In {folder}, {_listed(names)} {'is' if len(names) == 1 else 'are'} {state}; run `{shlex.join(words)}`{doubt}."
    )


def sample_zeros(config: ModelConfig, shard: ShardMap, descriptor: int) -> list[bool]:
    """For a few of the shard's matrices and experts, whether each ends in zeros."""
    matrices = [tensor for _, tensor in shard.spine_tensors(config) if tensor.spec.role is layout.Role.MATRIX]
    runs = [*shard.expert_runs(config).values(), *((tensor.offset, tensor.nbytes) for tensor in matrices)]
    runs.sort(reverse=True)
    ends = ((offset + length, min(length, _SAMPLE_BYTES)) for offset, length in runs[:: max(1, len(runs) // _SAMPLES)])
    return [not any(os.pread(descriptor, count, end - count)) for end, count in ends]


def _is_lfs_pointer(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return 0 < path.stat().st_size <= MAX_LFS_POINTER_BYTES and path.read_bytes().startswith(LFS_POINTER_START)
    return False


def _listed(names: Sequence[str]) -> str:
    """Every name or, where there are many numbered shards, their numbers: "shards 3-40 and 94"."""
    numbered = [re.fullmatch(r"model-([0-9]+)-of-[0-9]+\.safetensors", name) for name in names]
    if len(names) <= _MOST_NAMED or not all(numbered):
        return _joined(names)
    return "shards " + _joined(ranges(int(found[1]) for found in numbered if found).split(","))


def _joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _notes(path: Path) -> list[str]:
    for top in path.parents[:2]:  # of the download, in which a GGUF build has a subfolder
        with contextlib.suppress(OSError, ValueError):
            return (top / _NOTES_FOLDER / f"{path.relative_to(top)}.metadata").read_text().split()
    return []


def _first_hash(words: list[str], digits: int) -> str | None:
    return next((word for word in words if re.fullmatch(f"[0-9a-f]{{{digits}}}", word)), None)
