"""Unfinished replies: the seed, the prompt's scores and each token so far, kept until the reply ends.

A journal is lines of JSON, each behind its checksum, and is only appended to. A crash can cut the last line, which
then does not count. Its tokens outlive a change of arithmetic, unlike a snapshot.
"""

import hashlib
import json
import secrets
import zlib
from collections.abc import Sequence
from typing import Any

from deltafin.engine.request import Request, Score, Token
from deltafin.engine.state_folder import StateFolder

VERSION = 1
MOST_IN_MEMORY = 16


class Journal:
    def __init__(self, name: str, seed: int, folder: StateFolder) -> None:
        self.name = name
        self.seed = seed
        self.prompt_scores: list[Score] = []
        self.tokens: list[Token] = []
        self._folder = folder
        self._on_disk = False

    def add_prompt_scores(self, scores: Sequence[Score]) -> None:
        self.prompt_scores += scores
        self._record(_scores_record(scores))

    def add_token(self, token: Token) -> None:
        self.tokens.append(Token(token.id, token.score))
        self._record(_token_record(token))

    def forget_tokens(self) -> None:
        self.tokens, self._on_disk = [], False

    def _record(self, record: dict[str, Any]) -> None:
        """The first record of a run writes the whole file anew, which drops a line that a crash had cut."""
        if self._on_disk:
            self._folder.append(self.name, _line(record))
        elif self._folder.enabled:
            records = [{"version": VERSION, "name": self.name, "seed": self.seed}, _scores_record(self.prompt_scores)]
            data = b"".join(map(_line, [*records, *map(_token_record, self.tokens)]))
            self._folder.write(self.name, len(data), lambda file: file.write(data))
            self._on_disk = True


class Journals:
    """`identity` stands for the weights, the spine, the layer class and the device."""

    def __init__(self, identity: str, folder: StateFolder) -> None:
        self._identity = identity
        self._folder = folder
        self._memory: dict[str, Journal] = {}

    def open(self, request: Request) -> Journal:
        """The journal of this request's unfinished reply, or a new one."""
        name = f"{self._key(request)}.reply"
        journal = self._memory.pop(name, None) or self._load(name)
        seed = secrets.randbits(31) if request.sampling.seed is None else request.sampling.seed
        self._memory[name] = journal or Journal(name, seed, self._folder)
        if len(self._memory) > MOST_IN_MEMORY:
            del self._memory[next(iter(self._memory))]
        return self._memory[name]

    def finish(self, journal: Journal) -> None:
        self._memory.pop(journal.name, None)
        self._folder.delete(journal.name)

    def _key(self, request: Request) -> str:
        """Everything that decides the reply's tokens and scores. Its length limit does not."""
        s = request.sampling
        sampling = [float(x) for x in (s.temperature, s.top_p, s.presence_penalty, s.frequency_penalty)]
        biases = sorted((int(token), float(bias)) for token, bias in s.logit_bias.items())
        wants = [request.constraint and request.constraint.key, request.top_logprobs, request.score_prompt]
        prompt = [int(token) for token in request.prompt_ids]
        parts = [self._identity, prompt, sorted(request.stop_ids), sampling, s.seed, biases, wants]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def _load(self, name: str) -> Journal | None:
        if name not in self._folder.names():
            return None
        path = self._folder.path / name
        try:
            lines = path.read_bytes().splitlines()
        except OSError:
            lines = []
        records = []
        for line in lines:
            if line[:9] != b"%08x " % zlib.crc32(line[9:]):
                break
            records.append(json.loads(line[9:]))
        if not records or records[0].get("version") != VERSION or records[0].get("name") != name:
            self._folder.warn_once(name, f"skipping {path}: it is damaged, or a newer Deltafin wrote it.")
            return None
        if len(records) < len(lines):
            self._folder.warn_once(name, f"{path} is damaged or cut short; going on from its last good token.")
        journal = Journal(name, records[0]["seed"], self._folder)
        for record in records[1:]:
            journal.prompt_scores += map(_score, record.get("prompt_scores", ()))
            if "id" in record:
                journal.tokens.append(Token(record["id"], record["score"] and _score(record["score"])))
        return journal


def _line(record: dict[str, Any]) -> bytes:
    body = json.dumps(record, separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(body), body)


def _scores_record(scores: Sequence[Score]) -> dict[str, Any]:
    return {"prompt_scores": [[score.logprob, score.top] for score in scores]}


def _token_record(token: Token) -> dict[str, Any]:
    return {"id": token.id, "score": token.score and [token.score.logprob, token.score.top]}


def _score(record: list[Any]) -> Score:
    return Score(record[0], tuple((token_id, logprob) for token_id, logprob in record[1]))
