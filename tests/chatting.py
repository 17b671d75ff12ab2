"""A real server for the chat page, whose engine a test can hold still, and conversations that were there before it."""

import base64
import secrets
import sys
import time

import requests
from PIL import Image

import brakes
import support
from deltafin.answers.database import Database
from deltafin.answers.store import MIGRATIONS, Store
from deltafin.pictures.reader import preview
from deltafin.protocol.responses_output import KeptAnswer, KeptPiece
from deltafin.server.page.conversations import Attachment, Conversations, Question, StoredFile, TurnSettings
from deltafin.settings import Settings
from serving import Server
from support import wait_for
from visionkit import encoded

SATURN = "What are the three largest moons of Saturn?"
MOONS = "The three largest moons of Saturn are Titan, Rhea and Iapetus."
FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."
COLOUR = "What colour is this?"
# Made up, in the style of reasoning models.
ANSWERS = {file.stem: file.read_text("utf-8") for file in sorted((support.REPO / "tests/data/answers").glob("*.md"))}


def new_id():
    return secrets.token_hex(8)


def plain(colour, format_name="PNG", size=(640, 480)):
    return encoded(Image.new("RGB", size, colour), format_name)


class PageServer(Server):
    def __init__(self, folder, *arguments, key=None, loading=False, env=None):
        self.folder, self.key, self._brakes = folder, key, folder / "brakes"
        self._brakes.mkdir(exist_ok=True)
        if loading:
            (self._brakes / "loading").touch()
        program = [sys.executable, brakes.__file__, str(self._brakes)]
        env = {"PYTHONPATH": str(support.TOOLS)} | ({"K3_API_KEY": key} if key else {}) | (env or {})
        super().__init__(folder, *arguments, env=env, program=program)

    def hold_after(self, layers):
        """The engine runs so many more layers, of which the toy has four in a pass, and then stands still."""
        (self._brakes / "next").write_text(f"{layers} {new_id()}")
        (self._brakes / "next").replace(self._brakes / "layers")

    def hold_the_tower(self):
        (self._brakes / "looking").touch()

    def release(self):
        for name in ("layers", "loading", "looking"):
            (self._brakes / name).unlink(missing_ok=True)

    def fail_next_layer(self):
        (self._brakes / "fail").touch()
        self.release()

    def call(self, method, path, body=None, **headers):
        headers = ({"authorization": f"Bearer {self.key}"} if self.key else self.authorization) | headers
        return requests.request(method, f"{self.url}/page/{path}", json=body, headers=headers)

    def do(self, path, **body):
        response = self.call("POST", path, body)
        assert response.status_code == 200, response.text
        return response.json()

    def upload(self, data, name="a.png"):
        self.do("files", id=(file := new_id()), name=name, file=base64.b64encode(data).decode())
        return file

    def send(self, text, conversation=None, parent=None, files=(), **settings):
        """Returns the turn's id, which is also that of a new conversation."""
        turn = new_id()
        self.do("turns", id=turn, conversation=conversation, parent=parent, text=text, files=files, settings=settings)
        return turn

    def thread(self, conversation, **body):
        return self.do("sync", open=conversation, **body)["thread"]

    def last_turn(self, conversation, condition=lambda turn: turn["status"] not in ("queued", "in_progress")):
        return wait_for(lambda: condition(turn := self.thread(conversation)["turns"][-1]) and turn)

    def plant(self, exchanges, picture=None, after=None):
        """Store a conversation of (message, reasoning, answer), which the toy could never have. Returns its id.

        Each message gets a copy of `picture`, if that file is given. With the id of a turn as `after`, they are a new
        branch from there.
        """
        folder = self.folder / "root" / "k3-answers"
        store, conversations = Store(Database(folder / "answers.sqlite", MIGRATIONS), 10**9), Conversations(folder)
        first, parent = after and conversations.find_turn(after).conversation, after
        shown = picture and preview(picture, "planted.png", Settings.from_env())
        with conversations.database.write(), store.database.write():
            for text, reasoning, content in exchanges:
                answer = KeptAnswer(f"resp_{new_id()}", "planted", "planted", 0, int(time.time()), 1)
                store.add(answer, {"input": [{"role": "user", "content": text}]})
                store.append(answer.id, 0, [KeptPiece(1, reasoning, content)])
                store.end(answer.id, "completed")
                question = Question(first, parent, text, TurnSettings("", "low", None))
                attachments = [Attachment(new_id(), "planted.png", 640, 480, 20, None)] if picture else []
                for attachment in attachments:
                    conversations.add_file(StoredFile(attachment.id, attachment.name, shown), picture)
                parent = conversations.add(new_id(), question, answer.id, attachments).id
                first = first or parent
        store.database.close()
        conversations.database.close()
        return first
