"""K3's tokenizer: byte-level BPE from `tiktoken.model`, then a block of special ids. It adds no BOS or EOS."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import tiktoken

from deltafin.errors import DeltafinError
from deltafin.files import read_json_object

RANKS_FILE = "tiktoken.model"
NAMES_FILE = "tokenizer_config.json"
SPECIAL_IDS = 256
CHARACTER_BYTES = 64  # of memory while text is tokenized, if each byte of it is a token

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

# Moonshot's tokenizer cuts long input at these lengths and encodes each piece alone. The cuts change the ids.
_SLICE_CHARACTERS = 400_000
_RUN_CHARACTERS = 25_000

_CONTROL_NAMES = {1: "[EOS]", 2: "<|end_of_msg|>", 3: "<|open|>", 4: "<|close|>", 5: "<|sep|>"}  # by place in the block
_MEDIA_PLACES = (18, 19, 20)
_MAX_RANKS_BYTES = 64 << 20
_FIX = "download that file again"


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, ranks: Mapping[bytes, int], names: Mapping[int, str] | None = None) -> None:
        """`ranks` numbers the ordinary tokens from 0; `names` spells special ids other than the control ones."""
        self.first_special = len(ranks)
        self.vocab_size = self.first_special + SPECIAL_IDS
        control = {self.first_special + place: name for place, name in _CONTROL_NAMES.items()}
        self.eos, self.end, self.open, self.close, self.sep = control
        self.media_begin, self.media_content, self.media_end = (self.first_special + n for n in _MEDIA_PLACES)
        self.stop_ids = frozenset({self.end, self.eos})
        known = {**(names or {}), **control}
        spellings = [known.get(i, f"<|reserved_token_{i}|>") for i in range(self.first_special, self.vocab_size)]
        self.special_tokens = {name: i for i, name in enumerate(spellings, self.first_special)}
        self.encoding = tiktoken.Encoding(
            "kimi-k3", pat_str=PATTERN, mergeable_ranks=dict(ranks), special_tokens=self.special_tokens
        )
        self._bytes = sorted(ranks, key=ranks.__getitem__) + [name.encode() for name in spellings]

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        ranks = _read_ranks(folder / RANKS_FILE)
        return cls(ranks, _read_names(folder / NAMES_FILE, len(ranks)))

    def encode(self, text: str, special: bool) -> list[int]:
        """With `special`, a spelling such as <|sep|> becomes its id. Without, it is characters like any others."""
        ids: list[int] = []
        for piece in _pieces(text):
            ids += self.encoding.encode(piece, allowed_special="all" if special else set(), disallowed_special=())
        return ids

    def encode_each(self, *segments: str) -> list[int]:
        """Plain text, with no merge across the segments' edges."""
        return [token_id for segment in segments for token_id in self.encode(segment, special=False)]

    def token_bytes(self, token_id: int) -> bytes:
        """A special id gives its spelling. A model's head may have rows beyond the vocabulary; those give nothing."""
        return self._bytes[token_id] if 0 <= token_id < self.vocab_size else b""

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")


def _pieces(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _SLICE_CHARACTERS):
        part, start = text[offset : offset + _SLICE_CHARACTERS], 0
        if len(part) > _RUN_CHARACTERS:
            for run in re.finditer(r"\s+|\S+", part):
                for cut in range(run.start() + _RUN_CHARACTERS, run.end(), _RUN_CHARACTERS):
                    yield part[start:cut]
                    start = cut
        yield part[start:]


def _read_ranks(path: Path) -> dict[bytes, int]:
    # tiktoken's own loader keeps a copy under the file's path, which goes stale when the file is replaced.
    try:
        with open(path, "rb") as file:
            fields = file.read(_MAX_RANKS_BYTES).split()
        pairs = zip(fields[::2], fields[1::2], strict=True)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    except OSError as error:
        raise DeltafinError(f"Cannot read {path} ({error.strerror}); {_FIX}.") from None
    except ValueError:
        ranks = {}
    # tiktoken aborts on a vocabulary that lacks a byte or gives a rank twice.
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise DeltafinError(f"{path} is damaged (it is not a whole tiktoken vocabulary); {_FIX}.")
    return ranks


def _read_names(path: Path, first_special: int) -> dict[int, str]:
    added = read_json_object(path, _FIX).get("added_tokens_decoder")
    try:
        names = {int(key): entry["content"].encode().decode() for key, entry in added.items()}  # type: ignore[union-attr]
    except (AttributeError, KeyError, TypeError, ValueError):
        names = {}
    if not names or not all(names.values()) or len(set(names.values())) < len(names):
        raise DeltafinError(f"{path} is damaged (added_tokens_decoder does not list the special tokens); {_FIX}.")
    for place, name in _CONTROL_NAMES.items():
        # Catches a vocabulary cut at a line's end, and K2's files, which have the same ranks.
        if names.get(first_special + place) != name:
            raise DeltafinError(
                f"{path} and {RANKS_FILE} are not K3's pair ({name} should be id {first_special + place}); "
                "download both files again."
            )
    return names
