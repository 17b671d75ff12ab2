"""Records continuations, with their logprobs, from the OpenAI-compatible endpoint that the user names."""

import contextlib
import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from deltafin.console import progress
from deltafin.errors import DeltafinError
from deltafin.quality.passages import RECORDING_VERSION, Entry, recorded_tokens
from deltafin.text.files import replace_contents, writing

TIMEOUTS_S = (30, 3600)  # to connect, and of silence: the endpoint may be as slow as Deltafin


class Endpoint:
    def __init__(self, base_url: str, api_key: str | None) -> None:
        self._base = re.sub(r"(/(chat/)?completions)?/*$", "", base_url.strip())
        try:
            parts = urlsplit(self._base)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise DeltafinError("--record needs the endpoint's base URL, such as http://127.0.0.1:8000/v1.")
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise DeltafinError("The --api-key-file does not hold a key; put the key alone in it, on one line.")
        self._name = parts.netloc.rpartition("@")[2]  # without a password
        self._key = api_key
        self._session = requests.Session()
        # Only refusals are sent again. An answer that timed out may already have been paid for.
        refusals = Retry(4, connect=0, read=0, status_forcelist=(429, 503), allowed_methods=None, backoff_factor=1)
        self._session.mount(f"{parts.scheme}://", HTTPAdapter(max_retries=refusals.new(raise_on_status=False)))

    def ask(self, request: dict[str, Any], origin: str) -> dict[str, Any]:
        url = self._base + ("/chat/completions" if "messages" in request else "/completions")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            reply = self._session.post(url, json=request, headers=headers, timeout=TIMEOUTS_S, allow_redirects=False)
        except requests.RequestException as error:
            raise DeltafinError(
                f"No answer from {self._name} ({type(error).__name__}); check the URL and run this again to go on."
            ) from None
        try:
            response = reply.json()
        except ValueError:
            response = None
        if reply.status_code != 200 or not isinstance(response, dict) or response.get("error"):
            said = reply.text.replace(self._key, "<key>") if self._key else reply.text
            raise DeltafinError(
                f"{self._name} answered {origin} with status {reply.status_code} and {said.strip()[:300]!r}; "
                "check the URL (it usually ends in /v1), --endpoint-model and --api-key-file."
            )
        if recorded_tokens(response) is None:
            raise DeltafinError(f"{self._name} gave no logprobs for {origin}; use an endpoint and model that do.")
        return response

    def close(self) -> None:
        self._session.close()


def record(entries: list[Entry], endpoint: Endpoint, model: str, max_new: int, output: Path) -> int:
    """Add to `output` the answers that it lacks, and return how many those were."""
    wanted = [(_request(entry, model, max_new), entry.origin) for entry in entries]
    recorded = Counter(map(_canonical, _earlier_requests(output)))  # a line that is there twice needs two answers
    missing = []
    for request, origin in wanted:
        recorded[_canonical(request)] -= 1
        if recorded[_canonical(request)] < 0:
            missing.append((request, origin))
    target = Path(os.path.realpath(output))
    is_writable = os.access(target.parent, os.W_OK) and (not target.exists() or os.access(target, os.W_OK))
    if missing and not is_writable:
        raise DeltafinError(f"Cannot write {output}; name another place with --output.")
    with progress("Recording", len(wanted), "answer", initial=len(wanted) - len(missing), leave=False) as bar:
        for request, origin in missing:
            response = endpoint.ask(request, origin)
            line = json.dumps({"version": RECORDING_VERSION, "request": request, "response": response}) + "\n"
            with writing(output):
                earlier = output.read_bytes() if output.exists() else b""
                if earlier and not earlier.endswith(b"\n"):
                    earlier += b"\n"
                replace_contents(output, earlier + line.encode())
            bar.update()
    return len(missing)


def _request(entry: Entry, model: str, max_new: int) -> dict[str, Any]:
    """The body to send for a line. The line's own fields, such as `temperature`, are kept."""
    body = {"prompt": entry.fields["text"]} if isinstance(entry.fields.get("text"), str) else entry.fields
    if "messages" not in body and "prompt" not in body:
        raise DeltafinError(f'{entry.origin} has no prompt; give it "messages", "prompt" or "text".')
    limit = {} if "max_completion_tokens" in body else {"max_tokens": max_new}
    return {"model": model, **limit, **body, "logprobs": True if "messages" in body else 1, "stream": False}


def _earlier_requests(output: Path) -> list[Any]:
    if not output.exists():
        return []
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        if output.is_file():
            records = [json.loads(line) for line in output.read_text("utf-8-sig").split("\n") if line.strip()]
            if all(recorded_tokens(each["response"]) is not None for each in records):
                return [each["request"] for each in records]
    raise DeltafinError(f"{output} holds something other than recorded answers; name another file with --output.")


def _canonical(request: Any) -> str:
    return json.dumps(request, sort_keys=True)
