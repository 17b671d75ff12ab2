"""A real server process, and ways to talk to it."""

import contextlib
import functools
import http.client
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import requests
from openai.lib.streaming.chat import ChatCompletionStreamState

import support
import warm
from support import wait_for

MODEL = "deltafin-kimi-k3"
CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
NO_THINKING = {"thinking": {"type": "disabled"}}
NO_STOP = {"577": -100, "578": -100}  # the mini model's two stop tokens
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 10**6, "logit_bias": NO_STOP}


def user(text):
    return [{"role": "user", "content": text}]


def together(ask, cases):
    """`ask` for each case, all at once, so that a server which is not limited to one request shares their passes."""
    cases = list(cases)
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(ask, cases))


class Server:
    """Listening once it is made; `ready` waits for the model. `folder` gets its log and its DELTAFIN_ROOT."""

    def __init__(self, folder, *arguments, env=None, program=None):
        self._log_path = folder / "server.log"
        environment = os.environ | {"DELTAFIN_ROOT": str(folder / "root"), "K3_THREADS": "1", "K3_MODELING": "builtin"}
        with open(self._log_path, "w") as log:
            command = [*(program or support.script_command("serve_openai.py")), "--port", "0", *map(str, arguments)]
            self.process = warm.start(command, env=environment | (env or {}), stdout=log, stderr=log)
        self.port = int(self._wait_for_log(r"Listening on http://[0-9.]+:([0-9]+)/v1")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.home = (environment | (env or {}))["HOME"]  # in which commands look for its socket
        self.root = Path((environment | (env or {}))["DELTAFIN_ROOT"])
        token = self.root / "k3-meta" / "server-token"  # only a server with no key has one
        self.token = token.read_text().strip() if token.exists() else None
        self.authorization = {"authorization": f"Bearer {self.token}"} if self.token else {}

    @functools.cached_property
    def client(self):
        """Making one loads the system's certificates, and most servers never need it."""
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if "client" in vars(self):
            self.client.close()
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log_path.read_text()

    def _wait_for_log(self, pattern):
        wait_for(lambda: self.process.poll() is not None or re.search(pattern, self.log))
        assert re.search(pattern, self.log), self.log
        return re.search(pattern, self.log)

    def ready(self):
        self._wait_for_log("Ready: ")
        return self

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(120)

    def health(self):
        """Tests poll this, so it avoids what `requests` spends on each call."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/health")
            return json.load(connection.getresponse())

    def wait_until_running(self, condition=lambda running: True):
        return wait_for(lambda: (running := self.health()["running"]) and condition(running) and running)

    def wait_until_idle(self):
        wait_for(lambda: not self.health()["busy"])

    def post(self, path, body, **headers):
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = (self.authorization if path.startswith("/page/") else {}) | headers
        with requests.Session() as session:
            session.trust_env = False  # looking for proxies would take as long as the request
            return session.post(self.url + path, data, headers={"content-type": "application/json", **headers})

    def ask(self, path, **body):
        response = self.post(path, body)
        assert response.status_code == 200, response.text
        return response.json()

    @contextlib.contextmanager
    def abandoned(self, path, body, **headers):
        """Sends a request, and hangs up when the block ends."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", path, json.dumps(body), {"content-type": "application/json", **headers})
            yield connection


class HastyServer(Server):
    """It repeats a waiting stream's last event, and tries a postponed answer again, without the seconds between."""

    def __init__(self, folder, *arguments, env=None):
        program = support.hasty_command(
            "serve",
            server__replies__EVENT_EVERY_S=0.2,
            server__kept__routes__EVENT_EVERY_S=0.2,
            server__kept__background__RETRY_S=0.2,
            server__kept__background__LOOK_EVERY_S=0.1,
            server__kept__background__BACKOFF_FACTOR=1,
        )
        super().__init__(folder, *arguments, env={"PYTHONPATH": str(support.TOOLS), **(env or {})}, program=program)


def parts(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return choice.message.reasoning_content or "", choice.message.content or "", calls, choice.finish_reason


def joined_parts(chunks):
    """The same for a stream, as the SDK joins it."""
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return parts(state.current_completion_snapshot.choices[0])


def assert_error(response, status, *words, param=None):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["param"] == param
    for word in words:
        assert str(word) in error["message"]
