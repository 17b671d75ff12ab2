"""Batches through OpenAI's SDK."""

import json

from openai.types import Batch

from serving import CHAT, COMPLETIONS, NO_STOP
from support import wait_for

ENDLESS_ROW = {"prompt": [1, 2, 3], "max_tokens": 10**6, "logit_bias": NO_STOP}


def jsonl(bodies, url=CHAT):
    """`bodies` are by their custom_id, and each may be a pair of a URL and a body."""
    pairs = {name: body if isinstance(body, tuple) else (url, body) for name, body in bodies.items()}
    rows = ({"custom_id": name, "method": "POST", "url": url, "body": body} for name, (url, body) in pairs.items())
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def upload(server, data, name="requests.jsonl", purpose="batch"):
    return server.client.files.create(file=(name, data), purpose=purpose)


def begin(server, bodies, url=CHAT, name="requests.jsonl", **fields):
    file = upload(server, bodies if isinstance(bodies, bytes) else jsonl(bodies, url), name)
    return server.client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", **fields)


def begin_raw(server, bodies):
    return begin(server, bodies, COMPLETIONS)


def when(server, batch, condition=lambda batch: batch.status != "in_progress"):
    found = wait_for(lambda: condition(now := server.client.batches.retrieve(batch.id)) and now)
    return Batch.model_validate(found.to_dict(), strict=True)


def lines(server, file_id):
    """By their custom_id, in the file's order."""
    rows = [json.loads(line) for line in server.client.files.content(file_id).text.splitlines()] if file_id else []
    assert len({row["custom_id"] for row in rows}) == len({row["id"] for row in rows}) == len(rows)
    return {row["custom_id"]: row for row in rows}


def bodies(server, batch):
    return {name: row["response"]["body"] for name, row in lines(server, when(server, batch).output_file_id).items()}


def choices(server, batch):
    return {name: body["choices"] for name, body in bodies(server, batch).items()}


def error_codes(server, batch):
    return {name: row["error"]["code"] for name, row in lines(server, when(server, batch).error_file_id).items()}


def rows_in_engine(server):
    return [request for request in server.health()["requests"] if request["id"].startswith("row_")]


def tokens_of_rows(server):
    return sum(row["new_tokens"] for row in rows_in_engine(server))
