"""Unfinished replies: the seed, the prompt's scores and each token so far, kept until the reply ends.

A journal is lines of JSON and is only appended to, by the one sequence that holds its lock. Each line's checksum
continues that of the line before, so one that is cut, dropped, repeated or another's ends what is believed.
Its tokens outlive a change of arithmetic, unlike a snapshot.

The file is REQUEST-SERIAL.reply, and a line is eight hex digits of CRC-32, a space and an object. The first is
{version, name, seed, prompt}, and the others {prompt_scores} or {id, score}. Version 2 has no `prompt`. In version 1
the name also had no serial, and each checksum stood alone.
"""

import contextlib
import errno
import hashlib
import json
import os
import secrets
import time
import zlib
from collections import abc
from dataclasses import replace
from typing import IO, Any

from deltafin import host, memory
from deltafin.engine.cache.erasure import Erasure
from deltafin.engine.cache.folder import JOURNAL_SUFFIX, StateFolder
from deltafin.engine.request import Request, Score, Token
from deltafin.engine.sequence import Sequence
from deltafin.errors import DeadEnd
from deltafin.files import make_folder

VERSION = 3
MOST_IN_MEMORY = 256
SCORE_BYTES = 150  # in memory, for a token and for each of its scores


class Journal:
    """Each record is in the file before its token is handed on, so a killed process loses none.

    One without a `name` has no file: its caller keeps the tokens. `file` is open and locked.
    """

    def __init__(self, name: str, seed: int, folder: StateFolder, file: IO[bytes] | None = None) -> None:
        self.name = name
        self.seed = seed
        self.prompt_key = ""  # by which it is found when that prompt is deleted
        self.prompt_scores: list[Score] = []
        self.tokens: list[Token] = []
        self.room = memory.Reservation("An unfinished reply", lasting=True)  # while it waits in memory for a retry
        self._folder = folder
        self._file = file
        self._checksum: int | None = None  # of the file's last line; None while the file is not to be appended to

    @property
    def on_disk(self) -> bool:
        return self._checksum is not None

    def add_prompt_scores(self, scores: abc.Sequence[Score]) -> None:
        self.prompt_scores += scores
        self._record(_scores_record(scores))

    def add_token(self, token: Token) -> None:
        self.tokens.append(Token(token.id, token.score))
        self._record(_token_record(token))

    def forget_tokens(self) -> None:
        self.tokens, self._checksum = [], None

    def rewrite(self) -> None:
        """Make the file anew, locked before anyone can see it. That also drops a line that a crash had cut."""
        header = {"version": VERSION, "name": self.name, "seed": self.seed, "prompt": self.prompt_key}
        records = [header, _scores_record(self.prompt_scores)]
        data, checksum = _lines([*records, *map(_token_record, self.tokens)], 0)
        make_folder(self._folder.path, private=True)
        temporary = self._folder.path / f".{self.name}.tmp"
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(open(temporary, "wb", buffering=0, opener=_private))
            on_failure.callback(temporary.unlink)
            if not host.try_lock(file):
                raise BlockingIOError(errno.EAGAIN, "another process is writing this journal")
            _write_all(file, data)
            if len(self.tokens) > 1:  # it replaces work that a power cut would otherwise have spared
                os.fsync(file.fileno())
            temporary.replace(self._folder.path / self.name)
            on_failure.pop_all()
        self.release()
        self._file, self._checksum = file, checksum

    def release(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = self._checksum = None

    def _record(self, record: dict[str, Any]) -> None:
        if not (self.name and self._folder.enabled):
            return
        with self._folder.warning_of_failure():
            if self._file is None or self._checksum is None or os.fstat(self._file.fileno()).st_nlink == 0:
                return self.rewrite()
            data, checksum = _lines([record], self._checksum)
            self._checksum = None  # until the line is whole
            _write_all(self._file, data)
            self._checksum = checksum


class Journals:
    """`identity` is the model's `reply_key`.

    Equal requests that overlap, in one process or several, each have a journal of their own.
    """

    def __init__(self, identity: str, folder: StateFolder) -> None:
        self._identity = identity
        self._folder = folder
        self._memory: dict[str, Journal] = {}  # those that nobody holds and that are not on disk
        self._held: set[str] = set()
        self._ended: list[abc.Sequence[Sequence]] = []  # answers that wait to be read, with their journals held

    def open(self, request: Request) -> Journal:
        """The oldest unfinished reply to this request that nobody holds, or a new one."""
        seed = secrets.randbits(31) if request.sampling.seed is None else request.sampling.seed
        if request.kept_reply is not None:
            unwritten = Journal("", seed, self._folder)
            unwritten.tokens = [each if isinstance(each, Token) else Token(each) for each in request.kept_reply]
            return unwritten
        # A journal outlives a change of the tower's arithmetic, as it does one of the model's.
        prompt = (replace(request, tower_arithmetic="") if request.pictures else request).prompt
        key = self._key(request, prompt.key())
        self._folder.scan()
        names = {*(name for name in list(self._memory) if name.startswith(key)), *self._folder.journals_of(key)}
        journals = (self._memory.pop(name, None) or self._load(name) for name in sorted(names - self._held))
        if (journal := next(filter(None, journals), None)) is None:
            journal = Journal(f"{key}-{time.time_ns():016x}{secrets.token_hex(4)}{JOURNAL_SUFFIX}", seed, self._folder)
            if not request.pictures:
                self._migrate(request, journal)
        journal.room.release()
        journal.prompt_key = request.prompt.key()
        self._held.add(journal.name)
        return journal

    def erase(self, erasure: Erasure) -> None:
        """Those in memory; the folder erases the others. Unlike the rest, this is for any thread."""
        for name, journal in self._memory.copy().items():
            if journal.prompt_key in erasure.prompt_keys:
                self._memory.pop(name, None)

    def close(self, answer: abc.Sequence[Sequence]) -> None:
        """All the sequences of an answer have ended. Unless it was delivered whole, their journals stay for a retry."""
        if any(sequence.listener.has_unread for sequence in answer):
            self._ended.append(answer)
        else:
            self._release(answer, delivered=all(sequence.error is None for sequence in answer))

    def close_delivered(self, closing: bool = False) -> None:
        """Close those that were waiting to be read, and have now been read or given up."""
        waiting, self._ended = self._ended, []
        for answer in waiting:
            if any(s.listener.has_unread and (closing or s.cancelled) for s in answer):
                self._release(answer, delivered=False)
            else:
                self.close(answer)

    def _release(self, answer: abc.Sequence[Sequence], delivered: bool) -> None:
        for sequence in (s for s in answer if s.began_at is not None and s.request.kept_reply is None):
            journal = sequence.journal
            if not _is_worth_keeping(sequence, delivered):
                self._delete(journal.name)
            elif journal.on_disk:
                self._folder.keep_journal(journal.name)
            else:
                scores = (len(journal.prompt_scores) + len(journal.tokens)) * (2 + (sequence.request.top_logprobs or 0))
                with contextlib.suppress(memory.NoMemory):  # a retry then computes it again
                    journal.room.resize(SCORE_BYTES * scores, wait_s=0)
                    self._memory[journal.name] = journal
            journal.release()
            self._held.discard(journal.name)
        for name in list(self._memory)[:-MOST_IN_MEMORY]:
            self._memory.pop(name, None)

    def _key(self, request: Request, prompt: object) -> str:
        """Everything that decides the reply's tokens and scores. Its length limit does not."""
        s = request.sampling
        sampling = [float(x) for x in (s.temperature, s.top_p, s.presence_penalty, s.frequency_penalty)]
        biases = sorted((int(token), float(bias)) for token, bias in s.logit_bias.items())
        rules = request.constraint and request.constraint.key
        wants: list[object] = [rules, request.top_logprobs, request.score_prompt]
        wants += [request.first_scored] if request.first_scored else []
        wants += [{"think_tokens": request.thinking_budget.tokens}] if request.thinking_budget else []
        wants += [{"top_k": s.top_k, "min_p": s.min_p}] if s.top_k or s.min_p else []
        parts = [self._identity, prompt, sorted(request.stop_ids), sampling, s.seed, biases, wants]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def _migrate(self, request: Request, journal: Journal) -> None:
        """Take over the request's journal of version 1, whose name hashed a text's ids themselves."""
        key = self._key(request, request.prompt.ids)
        if (name := key + JOURNAL_SUFFIX) in self._folder.journals_of(key) and (old := self._load(name)) is not None:
            journal.seed, journal.prompt_scores, journal.tokens = old.seed, old.prompt_scores, old.tokens
            with self._folder.warning_of_failure():
                journal.rewrite()
                self._delete(name)
            old.release()

    def _load(self, name: str) -> Journal | None:
        """None if it has gone, another sequence holds it, or it cannot be understood."""
        path = self._folder.path / name
        with contextlib.ExitStack() as on_failure:
            try:
                file = on_failure.enter_context(open(path, "rb"))
                if not host.try_lock(file) or not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    return None  # its holder may have just replaced it
                lines = file.read().splitlines()
            except FileNotFoundError:
                return None
            except OSError:
                lines = []
            records = _sound_records(lines)
            if not records or records[0].get("version") not in (1, 2, VERSION) or records[0].get("name") != name:
                self._folder.warn_once(name, f"skipping {path}: it is damaged, or a newer Deltafin wrote it.")
                return None
            if len(records) < len(lines):
                self._folder.warn_once(name, f"{path} is damaged or cut short; going on from its last good token.")
            journal = Journal(name, records[0]["seed"], self._folder, file)
            for record in records[1:]:
                journal.prompt_scores += map(_score, record.get("prompt_scores", ()))
                if "id" in record:
                    journal.tokens.append(Token(record["id"], record["score"] and _score(record["score"])))
            on_failure.pop_all()
        return journal

    def _delete(self, name: str) -> None:
        if self._folder.has(name):
            with self._folder.warning_of_failure():
                self._folder.remove(name)


def _is_worth_keeping(sequence: Sequence, delivered: bool) -> bool:
    """An unseeded sample is dropped once it is delivered or has led nowhere, so that the next request gets a new one.

    Any other reply would come out the same again, so what a lower limit cut from its replay is kept too.
    """
    sampling = sequence.request.sampling
    if sampling.temperature > 0 and sampling.seed is None:
        return not delivered and not isinstance(sequence.error, DeadEnd)
    return not delivered or len(sequence.journal.tokens) > len(sequence.reply)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _write_all(file: IO[bytes], data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def _lines(records: abc.Iterable[dict[str, Any]], checksum: int) -> tuple[bytes, int]:
    lines = []
    for record in records:
        body = json.dumps(record, separators=(",", ":")).encode()
        checksum = zlib.crc32(body, checksum)
        lines.append(b"%08x %s\n" % (checksum, body))
    return b"".join(lines), checksum


def _sound_records(lines: list[bytes]) -> list[dict[str, Any]]:
    """Up to the first line whose checksum fails. In version 1 each line's stood alone."""
    records: list[dict[str, Any]] = []
    checksum = 0
    for line in lines:
        chained = bool(records) and records[0].get("version") != 1
        checksum = zlib.crc32(line[9:], checksum if chained else 0)
        if line[:9] != b"%08x " % checksum:
            break
        records.append(json.loads(line[9:]))
    return records


def _scores_record(scores: abc.Sequence[Score]) -> dict[str, Any]:
    return {"prompt_scores": [[score.logprob, score.top] for score in scores]}


def _token_record(token: Token) -> dict[str, Any]:
    return {"id": token.id, "score": token.score and [token.score.logprob, token.score.top]}


def _score(record: list[Any]) -> Score:
    return Score(record[0], tuple((token_id, logprob) for token_id, logprob in record[1]))
