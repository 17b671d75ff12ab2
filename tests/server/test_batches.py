"""/v1/files and /v1/batches, as the real SDKs use them."""

import contextlib
import json
import random
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import requests
from openai.types import FileObject

from batchkit import (
    ENDLESS_ROW,
    begin,
    begin_raw,
    bodies,
    choices,
    error_codes,
    jsonl,
    lines,
    rows_in_engine,
    tokens_of_rows,
    upload,
    when,
)
from chatting import FRANCE, PARIS, PageServer
from responseskit import RESPONSES
from serving import CHAT, COMPLETIONS, MESSAGES, NO_STOP, Server, assert_error, user
from support import MINI, run_script, wait_for

QUICK = {"reasoning_effort": "none", "max_tokens": 3}


def sample(tokens, *prompt, **fields):
    return {"prompt": list(prompt or [1, 2]), "max_tokens": tokens, "temperature": 1, "logit_bias": NO_STOP, **fields}


def owner(server):
    return server.client.with_options(api_key=server.token)


def test_each_row_gets_what_its_api_gives_and_a_bad_one_goes_to_the_error_file(demo):
    picture = [{"type": "image_url", "image_url": {"url": str(MINI.with_name("mini-vision") / "pictures/dot.png")}}]
    rows = {
        "chat": (CHAT, {"messages": user(FRANCE), **QUICK, "n": 2, "temperature": 1, "seed": 3, "logprobs": True}),
        "too hot": (CHAT, {"messages": user("Hi"), "temperature": 9}),
        "raw \ud800": (COMPLETIONS, {"prompt": ["The", "A"], "max_tokens": 2, "echo": True, "logprobs": 1}),
        "a path": (CHAT, {"messages": user(picture)}),
        "response": (RESPONSES, {"input": "Hello!", **QUICK}),
        "message": (MESSAGES, {"messages": user("Hello!"), **QUICK}),
    }
    created = begin(demo, rows, metadata={"for": "morning"})
    assert (created.status, created.request_counts.total, created.output_file_id) == ("in_progress", 6, None)
    batch, results = when(demo, created), bodies(demo, created)
    assert (batch.status, batch.metadata, batch.expires_at) == ("completed", {"for": "morning"}, None)
    assert batch.request_counts.to_dict() == {"total": 6, "completed": 4, "failed": 2} and batch.completed_at
    assert list(results) == ["chat", "raw \ud800", "response", "message"]
    alone = {name: demo.ask(rows[name][0], **rows[name][1]) for name in results}
    for name, key in (("chat", "choices"), ("raw \ud800", "choices"), ("message", "content")):
        assert results[name][key] == alone[name][key]
    assert results["response"]["output"][0]["content"] == alone["response"]["output"][0]["content"]
    assert batch.usage.output_tokens == 6 + 4 + 3 + 3
    errors = lines(demo, batch.error_file_id)
    assert error_codes(demo, batch) == {"too hot": "invalid_request", "a path": "invalid_request"}
    assert "`temperature`" in errors["too hot"]["error"]["message"] and errors["too hot"]["response"] is None
    assert "opens no path" in errors["a path"]["error"]["message"]
    listed = requests.get(demo.url + RESPONSES, {"limit": 100}, headers=demo.authorization).json()["data"]
    assert all(each["id"].startswith("resp_") for each in listed)


def test_a_file_is_read_as_batch_py_reads_it_and_its_bad_lines_are_named(demo):
    table = f"id;Prompt;reasoning effort;max_tokens\r\nnº 1, café crème;{FRANCE};none;30\r\n".encode("utf-16")
    answered = choices(demo, begin(demo, table, name="Questions.CSV"))
    assert answered["nº 1, café crème"][0]["message"]["content"] == PARIS
    (notice,) = when(demo, begin(demo, b"prompt,my secret\n,x\n", name="a.csv")).notices
    assert 'not used: "my_secret"' in notice and "my_secret" not in demo.log
    naming_a_path = begin(demo, json.dumps({"prompt": "What is this?", "document": __file__}).encode())
    assert error_codes(demo, naming_a_path) == {"request-1": "invalid_request"}
    good = jsonl({"a": {"messages": user("Hi")}})
    failed = when(demo, begin(demo, good + b"{oops\n" + good + good.replace(b"chat/completions", b"embeddings")))
    assert (failed.status, failed.request_counts.total, failed.error_file_id) == ("failed", 0, None)
    assert [error.line for error in failed.errors.data] == [2, 3, 4] and "line 1" in failed.errors.data[1].message
    assert "holds no prompt" in when(demo, begin(demo, b"\n")).errors.data[0].message
    assert_error(demo.post(f"/v1/batches/{failed.id}/resume", None), 409, "create a new one")
    document = upload(demo, b"Dear Ann,", "letter.txt", "user_data")
    for file_id, endpoint, field in (
        (document.id, CHAT, "input_file_id"),
        ("file-\ud800", CHAT, "input_file_id"),
        (failed.input_file_id, "/v1/embeddings", "endpoint"),
    ):
        assert_error(demo.post("/v1/batches", {"input_file_id": file_id, "endpoint": endpoint}), 400, param=field)


def test_a_file_comes_back_whole_is_listed_and_is_deleted_with_either_sdk(demo):
    data = random.Random(1).randbytes(600_000) + b"\r\n--"
    first, second = (upload(demo, data, name, "vision") for name in ('../日本 "x".html', "b.bin"))
    assert FileObject.model_validate(first.to_dict(), strict=True) == demo.client.files.wait_for_processing(first.id)
    assert first.bytes == len(data) and first.filename.startswith("日本 ") and first.purpose == "vision"
    content = demo.client.files.content(first.id)
    assert content.read() == data and content.response.headers["content-disposition"] == "attachment"
    assert list(owner(demo).files.list(purpose="vision", limit=1)) == [second, first]
    assert list(owner(demo).files.list(purpose="vision", limit=1, order="asc")) == [first, second]
    assert demo.client.files.delete(first.id).deleted
    for call in (demo.client.files.retrieve, demo.client.files.content, demo.client.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(first.id)

    with anthropic.Anthropic(base_url=demo.url, api_key=demo.token) as claude:
        file = claude.files.upload(file=("notes.txt", b"Some notes", "text/plain"))
        assert type(file).model_validate(file.to_dict()) == claude.files.retrieve_metadata(file.id)
        assert (file.size_bytes, file.mime_type) == (10, "text/plain")
        assert [each.id for each in claude.files.list(limit=1)][:2] == [file.id, second.id]
        assert claude.files.download(file.id).read() == b"Some notes"
        assert claude.files.delete(file.id).type == "file_deleted"


def test_lists_need_the_token_and_only_files_take_a_form_and_from_no_other_page(demo):
    older, newer = (begin(demo, b"\n") for _ in range(2))
    assert [each.id for each in owner(demo).batches.list(limit=1)][:2] == [newer.id, older.id]
    other_page, form = {"origin": "http://localhost:3000"}, {"file": ("a.txt", b"text")}
    for path in ("/v1/files", "/v1/batches"):
        assert_error(requests.get(demo.url + path), 401, "token")
        assert_error(requests.get(f"{demo.url}{path}%0A"), 401, "token")
        assert_error(requests.get(demo.url + path, headers=demo.authorization | other_page), 403)
    for origin in ("http://localhost:3000", "https://example.com", "null"):
        assert_error(requests.post(f"{demo.url}/v1/files", files=form, headers={"origin": origin}), 403, "upload")
    assert requests.post(f"{demo.url}/v1/files", files=form, headers={"origin": demo.url}).ok
    for path in (CHAT, RESPONSES, "/v1/batches", f"/v1/batches/{newer.id}/cancel"):
        assert_error(requests.post(demo.url + path, files=form), 415, "application/json")
    assert_error(demo.post("/v1/files", {"file": "text"}), 415, "multipart/form-data")
    assert_error(requests.post(f"{demo.url}/v1/files", {"purpose": "x"}, files=form), 400, param="purpose")
    whole = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nsecret\r\n'
    for body, boundary in (
        (whole, "; boundary=b"),
        (2 * whole + b"--b--", "; boundary=b"),
        (b"x", "; boundary=b"),
        (whole, ""),
    ):
        response = demo.post("/v1/files", body, **{"content-type": f"multipart/form-data{boundary}"})
        assert_error(response, 400, "exactly one", param="file")


def test_a_batch_gives_its_only_place_to_a_question_and_can_be_cancelled_resumed_and_deleted(mini):
    batch = begin_raw(mini, {"done": sample(1), "endless": ENDLESS_ROW, "never": sample(1)})
    wait_for(lambda: tokens_of_rows(mini) >= 3)
    assert mini.ask(COMPLETIONS, **sample(2, 7))["usage"]["completion_tokens"] == 2  # with --queue 0
    output = batch.id.replace("batch_", "file-") + "-output"
    assert output not in [file.id for file in owner(mini).files.list()]
    assert_error(requests.delete(f"{mini.url}/v1/files/{output}"), 409, "cancel")

    cancelled = mini.client.batches.cancel(batch.id)
    assert cancelled.status == "cancelled" and cancelled.cancelled_at
    assert mini.client.batches.cancel(batch.id) == cancelled and list(bodies(mini, batch)) == ["done"]
    assert error_codes(mini, batch) == {"endless": "batch_cancelled", "never": "batch_cancelled"}
    mini.wait_until_idle()
    resumed = mini.post(f"/v1/batches/{batch.id}/resume", None).json()
    assert (resumed["status"], resumed["request_counts"]) == ("in_progress", {"total": 3, "completed": 1, "failed": 0})
    wait_for(lambda: tokens_of_rows(mini))
    assert requests.delete(f"{mini.url}/v1/batches/{batch.id}").json()["deleted"]
    mini.wait_until_idle()
    for gone in (f"batches/{batch.id}", f"files/{output}"):
        assert_error(requests.get(f"{mini.url}/v1/{gone}"), 404)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [(), ("--parallel", 2)])
def test_rows_stand_still_from_the_next_layer_while_a_question_is_answered_and_lose_nothing(tmp_path, arguments):
    """Once in a long prompt's pass, and once in a pass that decodes."""
    rows = {"long": sample(40, *range(300), seed=1), "twice": sample(40, seed=2, n=2), "short": sample(30, 9, seed=3)}
    with PageServer(tmp_path, "--model", MINI, *arguments) as server:
        server.ready().hold_after(2)
        batch = begin_raw(server, rows)
        wait_for(lambda: rows_in_engine(server))
        for phase in ("prefill", "decode"):
            while (long := rows_in_engine(server)[0])["phase"] != phase or long["layer"] not in (3, 4):
                server.hold_after(1)
                time.sleep(0.05)
            question = server.ask(RESPONSES, input=phase, background=True, max_output_tokens=4, logit_bias=NO_STOP)
            wait_for(lambda: any(each["id"].startswith("resp_") for each in server.health()["requests"]))
            server.hold_after(3)
            running = server.wait_until_running(lambda now: now["id"].startswith("resp_") and now["layer"] == 2)
            assert running["pass_tokens"] <= running["prompt_tokens"]
            assert {row["state"] for row in rows_in_engine(server)} == {"waiting"}
            assert rows_in_engine(server)[0]["layer"] <= long["layer"] + 2  # of 9; one may have been under way
            tokens = tokens_of_rows(server)
            while server.client.responses.retrieve(question["id"]).status == "in_progress":
                assert tokens_of_rows(server) == tokens
                server.hold_after(2)
                time.sleep(0.05)
        server.release()
        assert choices(server, batch) == {name: server.ask(COMPLETIONS, **row)["choices"] for name, row in rows.items()}
        assert "Traceback" not in server.log and "Resuming an interrupted" not in server.log


def on_root(folder, name, *arguments, model=("--model", MINI), **env):
    (folder / name).mkdir()
    return Server(folder / name, *model, *arguments, env={"DELTAFIN_ROOT": str(folder / "root"), **env})


def stored(root, query):
    with contextlib.closing(sqlite3.connect(root / "k3-answers" / "answers.sqlite")) as db:
        return db.execute(query).fetchall()


@pytest.mark.slow
def test_kills_restarts_and_the_loss_of_saved_states_change_no_result_and_repeat_no_token(tmp_path, root):
    chat = {"messages": user("Hi"), "max_tokens": 150, "temperature": 1, "logit_bias": NO_STOP, "logprobs": True}
    rows = {"a": (COMPLETIONS, sample(2)), "b": (CHAT, chat | {"n": 2}), "c": (COMPLETIONS, sample(150, logprobs=2))}
    batch, first_pieces = None, None
    for life, ending in enumerate((signal.SIGKILL, signal.SIGTERM, signal.SIGKILL)):
        with on_root(tmp_path, str(life), K3_EFFORT="max" if life else "low") as server:
            if batch:  # while the model loads
                assert server.client.batches.retrieve(batch.id).status == "in_progress"
            batch = batch or begin(server.ready(), rows)
            wait_for(lambda: stored(root, "SELECT count(*) FROM pieces")[0][0] > 60 * (life + 1))  # noqa: B023
            server.stop(ending)
        pieces = set(stored(root, "SELECT * FROM pieces"))
        assert pieces > (first_pieces or set())
        first_pieces = pieces
        assert run_script("setup_k3.py", "--remove", "state").returncode == 0
    listed = run_script("answers.py")
    assert "1 of 3 rows answered" in listed.stdout and "No server is running" in listed.stderr
    with on_root(tmp_path, "toy", model=["--demo"]) as toy:
        assert "1 waiting for another model" in toy.ready().log
        assert "another model" in toy.client.batches.retrieve(batch.id).errors.data[0].message
    with on_root(tmp_path, "last") as server:
        results = choices(server.ready(), batch)
        assert "Carrying on with an unfinished reply" in server.log and "Traceback" not in server.log
        for (name, (url, body)), (seed,) in zip(rows.items(), stored(root, "SELECT seed FROM answers"), strict=True):
            effort = {"reasoning_effort": "low"} if url == CHAT else {}
            assert results[name] == server.ask(url, **body, **effort, seed=seed)["choices"]


@pytest.mark.slow
def test_two_servers_answer_each_row_once_while_questions_keep_coming(tmp_path):
    rows = {str(n): sample(12, *range(n, n + 1 + 37 * (n % 9)), seed=n) for n in range(24)}
    with on_root(tmp_path, "a", "--parallel", 3) as one, on_root(tmp_path, "b", "--parallel", 5) as other:
        batch, chance = begin_raw(one.ready() and other.ready(), rows), random.Random(2)
        while one.client.batches.retrieve(batch.id).status == "in_progress":
            chance.choice([one, other]).ask(COMPLETIONS, **sample(2, *range(chance.choice([1, 280]))))
            time.sleep(chance.random() / 3)
        with ThreadPoolExecutor(5) as pool:
            alone = pool.map(lambda row: other.ask(COMPLETIONS, **row)["choices"], rows.values())
        assert choices(one, batch) == dict(zip(rows, alone, strict=True))
        assert (one.log + other.log).count("row_") == len(rows) and "row_" in one.log and "row_" in other.log
        assert (one.log + other.log).count("24 rows answered") == 1 and "Traceback" not in one.log + other.log


@pytest.mark.slow
def test_a_failure_of_the_engine_ends_the_batch_with_its_results_and_it_can_go_on(tmp_path):
    rows = {"first": sample(1, seed=1), "second": sample(200, seed=2), "third": sample(1, seed=3)}
    with PageServer(tmp_path, "--model", MINI, "--parallel", 1) as server:
        batch = begin_raw(server.ready(), rows)
        wait_for(lambda: tokens_of_rows(server) > 2)
        server.fail_next_layer()
        failed = when(server, batch)
        assert failed.status == "failed" and "unplugged" in failed.errors.data[0].message
        assert error_codes(server, batch) == {"second": "batch_failed", "third": "batch_failed"}
        shown = run_script("answers.py", "show", batch.id[:10])
        assert shown.returncode == 1 and "unplugged" in shown.stderr
        assert [json.loads(line)["custom_id"] for line in shown.stdout.splitlines()] == list(rows)
        assert run_script("answers.py", "resume", batch.id).returncode == 0
        followed = run_script("answers.py", "follow")
        assert followed.returncode == 0 and "3 of 3 rows answered" in followed.stderr
        assert followed.stdout == server.client.files.content(when(server, batch).output_file_id).text
        assert choices(server, batch) == {name: server.ask(COMPLETIONS, **row)["choices"] for name, row in rows.items()}
        assert "Its input stays" in run_script("answers.py", "delete", batch.id).stderr
        assert run_script("answers.py", "show", "file-").returncode == 1
        assert run_script("answers.py", "show", batch.input_file_id).stdout.encode() == jsonl(rows, COMPLETIONS)
        assert run_script("answers.py", "delete", batch.input_file_id).returncode == 0
        assert run_script("answers.py").stdout == ""


@pytest.mark.slow
@pytest.mark.parametrize("state_gb", ["0", "20"])
def test_at_the_cap_nothing_new_is_taken_and_nothing_is_dropped(tmp_path, root, state_gb):
    rows = {str(n): sample(40, n, logprobs=20) for n in range(8)}
    with on_root(tmp_path, "a", K3_STATE_GB=state_gb, K3_ANSWERS_GB="0.25MB") as server:
        with pytest.raises(openai.APIStatusError, match="507.*K3_ANSWERS_GB.*/v1/files/ID"):
            upload(server, bytes(250_000))
        batch = when(server, begin_raw(server.ready(), rows))
        assert (
            list(bodies(server, batch)) == list(rows)
            and server.client.files.retrieve(batch.output_file_id).bytes > 150_000
        )
        again = {"input_file_id": batch.input_file_id, "endpoint": COMPLETIONS}
        assert_error(server.post("/v1/batches", again), 507, "K3_ANSWERS_GB")
        assert_error(server.post(RESPONSES, {"input": "Hi", "background": True}), 507, "batches")
        assert list(bodies(server, batch)) == list(rows)
        server.client.files.delete(batch.output_file_id)
        assert server.client.batches.retrieve(batch.id).request_counts.completed == 8
        assert server.ask("/v1/batches", **again)["status"] == "in_progress"
    assert (root / "k3-answers").exists() == (state_gb != "0")


@pytest.mark.slow
def test_the_most_rows_are_taken_cancelled_and_deleted_and_one_more_is_refused(tmp_path):
    rows = {str(n): {"prompt": f"Question {n}", "max_tokens": 10**6, "logit_bias": NO_STOP} for n in range(50_001)}
    with on_root(tmp_path, "a") as server:
        assert "limit of 50,000" in begin_raw(server.ready(), rows).errors.data[0].message
        rows.popitem()
        batch = begin_raw(server, rows)
        wait_for(lambda: tokens_of_rows(server))
        assert server.ask(COMPLETIONS, **sample(2))["usage"]["completion_tokens"] == 2
        assert server.client.batches.cancel(batch.id).request_counts.failed == len(error_codes(server, batch)) == 50_000
        assert requests.delete(f"{server.url}/v1/batches/{batch.id}").ok and "Traceback" not in server.log
