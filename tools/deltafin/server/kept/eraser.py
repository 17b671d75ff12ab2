"""Deletes what the engine has saved of an answer that is deleted: its snapshots and journals, on disk and in memory."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterable
from dataclasses import replace

from deltafin import memory
from deltafin.answers.database import storage_error
from deltafin.answers.store import Store
from deltafin.engine.cache.erasure import Erasure, Mark, StoredPrompt
from deltafin.engine.request import Prompt, Request
from deltafin.engine.sequence import Sequence
from deltafin.errors import InputError
from deltafin.protocol.errors import ApiError
from deltafin.protocol.parsing import ParsedRequest
from deltafin.server.dispatcher import Dispatcher, shutting_down
from deltafin.server.kept.storing import parse_again
from deltafin.settings import GB, Settings

MOST_WATCHED = 64  # as many answers as the engine keeps snapshots in memory


class Eraser:
    """For any thread."""

    def __init__(self, store: Store, dispatcher: Dispatcher, settings: Settings) -> None:
        self._store, self._dispatcher, self._settings = store, dispatcher, settings
        self._watched: dict[str, StoredPrompt] = {}  # by the answer's id
        self._lock = threading.Lock()

    def prompt_of(self, parsed: ParsedRequest) -> StoredPrompt:
        """As the engine will save it. Several prompts, as a batch's row may have, are known by their common start."""
        first, *others = map(self._stored, parsed.requests[:: parsed.samples])
        start = os.path.commonprefix([first.data, *(other.data for other in others)]) or b""
        return StoredPrompt(start, len(start)) if others else first

    def prompt_of_kept(self, answer_id: str) -> StoredPrompt:
        """Earlier releases stored none, so it is made again. If this server cannot do that, it is the empty one."""
        if stored := self._store.prompt(answer_id):
            return stored
        kept, loaded = self._store.get(answer_id), self._dispatcher.loaded
        if loaded is None or kept.fingerprint != loaded.identity.shape_key:
            return StoredPrompt(is_foreign=loaded is not None)
        try:
            with self._store.room_for(answer_id):
                return self.prompt_of(parse_again(kept, self._store, loaded))
        except (InputError, ApiError) as error:
            if error.code == memory.BUSY:  # temporary, and an empty prompt would erase other work's states too
                raise
        return StoredPrompt()

    def erasure(self, prompts: Iterable[StoredPrompt]) -> Erasure:
        return Erasure(prompts, self._store.has_start)

    def erase_marked(self, marks: Iterable[Mark]) -> None:
        """Requests with those prompts that are still running save nothing more, unless they are kept answers."""
        if keys := (erasure := Erasure((), self._store.has_start, marks)).prompt_keys:
            unkept = (each for each in self._dispatcher.sequences() if each.request.kept_reply is None)
            self.erase(erasure, (), [each for each in unkept if self._prompt(each.request).key() in keys])

    def erase(self, erasure: Erasure, answer_ids: Collection[str] = (), running: Iterable[Sequence] = ()) -> None:
        """Once those answers are out of the store. Nothing more is saved of the sequences that are still `running`."""
        from deltafin.engine.cache.folder import StateFolder  # it imports torch, which start-up must not wait for

        if self._dispatcher.stopping.is_set():
            raise shutting_down("try again")
        path = self._settings.state_dir
        try:
            with self._store.database.read():  # its lock is always taken before the engine's
                if loaded := self._dispatcher.loaded:
                    loaded.engine.saves.erase(erasure, running)
                    loaded.engine.journals.erase(erasure)
                else:
                    with contextlib.closing(StateFolder(path, int(self._settings.state_gb * GB))) as folder:
                        folder.erase(erasure)
        except OSError as error:
            message = f"The saved states in {path} cannot be deleted ({error.strerror}); let the server write there."
            raise storage_error(message) from None
        finally:
            with self._lock:
                self._watched = {each: prompt for each, prompt in self._watched.items() if each not in answer_ids}

    def watch(self, answer_id: str, prompt: StoredPrompt) -> None:
        """Note that this server has worked on the answer: another that deletes it cannot reach this one's memory."""
        with self._lock:
            self._watched = dict([*self._watched.items(), (answer_id, prompt)][-MOST_WATCHED:])

    def catch_up(self, running_ids: Collection[str]) -> None:
        """Erase the watched answers that somebody else has deleted, once they have stopped."""
        watched = self._watched
        with self._store.database.read():
            if self._store.database.is_missing:  # it may yet be moved back
                return
            gone = watched.keys() - self._store.statuses(watched) - set(running_ids)
        if gone:
            self.erase(self.erasure(watched[each] for each in gone), gone)

    def _prompt(self, request: Request) -> Prompt:
        """With the keys that the engine gives its pictures."""
        if request.pictures:
            from deltafin.model.vision import TOWER_ARITHMETIC

            tower = self._dispatcher.model.weights.vision().identity
            request = replace(request, tower=tower, tower_arithmetic=TOWER_ARITHMETIC)
        return request.prompt

    def _stored(self, request: Request) -> StoredPrompt:
        prompt = self._prompt(request)
        return StoredPrompt(prompt.data, len(prompt.data_of(max(request.branch_points, default=len(prompt)))))
