"""Runs a release's own scripts, and keeps what they store and what they answer, for the tests in this folder.

    K3_CODE_DIR=... python tests/releases/record.py CHECKOUT_OF_3b5f2b4 CHECKOUT_OF_648e1a5 CHECKOUT_OF_64904fa OUT

It imports nothing of today's Deltafin. The snippets below run inside a release, and use that release's names.
"""

import base64
import contextlib
import hashlib
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import requests

DATA = Path(__file__).resolve().parents[1] / "data"
SCRATCH = Path("/tmp/k3")  # a manifest records where its root was, so this says nothing about who ran it
PICTURE = DATA / "mini-vision" / "pictures" / "odd.png"
SPINES = ("bf16", "packed", "int8", "int6", "int4")
SCRIPTS = {
    "doctor": "doctor.py",
    "setup": "setup_k3.py",
    "run": "kimi_run.py",
    "chat": "chat.py",
    "batch": "batch.py",
    "serve": "serve_openai.py",
    "worker": "worker.py",
    "fetch": "fetch_experts_all.py",
    "convert": "convert_spine_int8.py",
    "bench": "bench.py",
    "perplexity": "perplexity.py",
    "trace": "trace_report.py",
}
SETTINGS = {"K3_DEV": "cpu", "K3_MODELING": "builtin", "K3_SPINE": "bf16", "K3_SPEC": "0", "K3_THREADS": "1"}
TEXT = "Saturn has many moons, and the three largest of them are Titan, Rhea and Iapetus, in that order."

WRITE_CHECKPOINTS = """
from pathlib import Path
from deltafin.checkpoint import synthetic as s, synthetic_drafter as d
from deltafin.checkpoint.config import ModelConfig
sizes = s.TINY_SIZES | {"num_attention_heads": 1, "linear_attn_config": {"num_heads": 1, "head_dim": 16}}
sizes |= {"num_experts": 4, "intermediate_size": 64}
k3 = s.with_tower(s.k3_config(**sizes), **s.TINY_TOWER | {"vt_num_hidden_layers": 1})
s.write_checkpoint(Path("k3"), k3, 1, s.k3_preprocessor())
indexer = {"index_topk": 6, "index_num_heads": 2, "index_head_dim": 16}
s.write_checkpoint(Path("k3.1"), s.k3_config(**sizes | {"hidden_size": 32}, dsa_config=indexer), 2)
drafter = d.dspark_config(ModelConfig.parse(k3), **d.TINY_DRAFTER | {"num_hidden_layers": 1})
d.write_drafter(Path("drafter"), drafter, 3)
"""
SERVE_CHECKPOINT = """
import sys
from pathlib import Path
sys.path.append(sys.argv[2])
from installing import Hub
hub = Hub(Path(sys.argv[1]))
hub.serve_drafter(Path("drafter"))
print(hub.url, flush=True)
sys.stdin.read()
"""
# Runs a script with Ctrl-C pressed in the nth layer that it computes. With n = 0, every layer is only slow.
INTERRUPT = """
import itertools, os, runpy, signal, sys, time, torch
signal.signal(signal.SIGINT, signal.default_int_handler)
fatal, layers = int(sys.argv.pop(1)), itertools.count(1)
def after(module, inputs, output):
    if type(module).__name__.endswith("DecoderLayer"):
        if next(layers) == fatal:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.02)
torch.nn.modules.module.register_module_forward_hook(after)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
DESCRIBE_API = """
import deltafin, inspect, json
calls = {"load": deltafin.load} | {
    f"{kind.__name__}.{name}": member
    for kind in (deltafin.Model, deltafin.Stream)
    for name, member in vars(kind).items()
    if inspect.isfunction(member) and not name.startswith("_")
}
parameters = lambda call: [str(p.replace(annotation=p.empty)) for p in inspect.signature(call).parameters.values()]
positional = lambda call: sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in inspect.signature(call).parameters.values())
signatures = {name: {"parameters": parameters(call), "positional": positional(call)} for name, call in calls.items()}
print(json.dumps({"names": deltafin.__all__, "signatures": signatures}))
"""


class Release:
    def __init__(self, checkout):
        self.checkout = Path(checkout).resolve()
        warm = self.checkout / "tests" / "warm.py"  # it spares each command the import of torch
        self._spawn = runpy.run_path(str(warm))["start"] if warm.exists() else subprocess.Popen

    def start(self, *words, env=None, **options):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("K3_", "HF_")) or k == "K3_CODE_DIR"}
        paths = {"PYTHONPATH": str(self.checkout / "tools"), "HF_HOME": str(SCRATCH / "hf")}
        environment = inherited | paths | SETTINGS | {name: str(value) for name, value in (env or {}).items()}
        return self._spawn([sys.executable, *map(str, words)], env=environment, text=True, **options)

    def python(self, *words, env=None, status=0):
        process = self.start(*words, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        out, err = process.communicate()
        assert process.returncode == status, (words, err)
        return out

    def run(self, root, script, *words, env=None, interrupt_in=None):
        hook, status = (("-c", INTERRUPT, interrupt_in), 130) if interrupt_in else ((), 0)
        env = {"DELTAFIN_ROOT": Path(root).resolve()} | (env or {})
        return self.python(*hook, self.checkout / "tools" / script, *words, env=env, status=status)

    @contextlib.contextmanager
    def hub(self, folder):
        words = "-c", SERVE_CHECKPOINT, folder, self.checkout / "tests"
        with self.start(*words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield {"K3_HF_HOST": process.stdout.readline().strip()}

    @contextlib.contextmanager
    def server(self, root, env=None):
        """Yields its URL, and ends it with SIGKILL."""
        words = "-c", INTERRUPT, 0, self.checkout / "tools" / "serve_openai.py", "--port", 0
        with self.start(*words, env={"DELTAFIN_ROOT": root.resolve()} | (env or {}), stderr=subprocess.PIPE) as process:
            try:
                log = ""
                while "Ready: " not in log:
                    log += process.stderr.readline()
                    assert process.poll() is None, log
                yield re.search(r"Listening on (http://[0-9.:]+)/v1", log)[1]
            finally:
                process.kill()


def write_json(path, document):
    Path(path).write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def logits_digest(path):
    return hashlib.sha256(np.load(path).tobytes()).hexdigest()


def routed_positions(root):
    """A measure of work that no clock enters: the positions that went through a router, summed over the layers."""
    lines = map(json.loads, (root / "k3-meta" / "router_trace.jsonl").read_text().splitlines())
    return sum(len(line["ids"]) // line["k"] for line in lines)


def spare_root(install, *overlays):
    shutil.rmtree("spare", ignore_errors=True)
    for folder in (install, *overlays):
        shutil.copytree(folder, "spare", dirs_exist_ok=True)
    return Path("spare")


def pack(folder, path):
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for file in sorted(each for each in Path(folder).rglob("*") if each.is_file()):
            member = tarfile.TarInfo(str(file.relative_to(folder)))
            member.size = file.stat().st_size
            archive.addfile(member, io.BytesIO(file.read_bytes()))


def record_interface(release, out):
    (out / "help").mkdir(exist_ok=True)
    (out / "help" / "deltafin.txt").write_text(
        release.python(release.checkout / "tools" / "deltafin" / "__main__.py", "--help")
    )
    for script in SCRIPTS.values():
        (out / "help" / script).with_suffix(".txt").write_text(release.run("spare", script, "--help"))
    write_json(out / "interface.json", json.loads(release.python("-c", DESCRIBE_API)) | {"scripts": SCRIPTS})


def record_logits(release, out):
    for source in ("mini", "mini-vision"):
        shutil.copytree(DATA / source, "mini", dirs_exist_ok=True)
    release.run("adopted", "setup_k3.py", "--from", "mini")
    for spine in SPINES[1:]:
        release.run("adopted", "convert_spine_int8.py", "--to", spine)
    text = ["--prompt-ids", ",".join(str(7 * n * n % 500) for n in range(1, 20)), "--max-new", "3"]
    picture = ["--image", PICTURE.name, "--prompt", "What?", "--reasoning-effort", "none", "--max-new", "2"]
    choices = {spine: (text, {"K3_SPINE": spine}) for spine in SPINES}
    choices |= {f"{s}-approx": (text, {"K3_SPINE": s, "K3_APPROX": "1"}) for s in SPINES if s != "packed"}
    choices |= {"one-expert": (text, {"K3_EXPERTS": "1"}), "picture": (picture, {})}
    cases = {}
    for layer in ("builtin", "moonshot"):
        for name, (words, env) in choices.items():
            env = env | {"K3_MODELING": layer, "K3_STATE_GB": "0"}
            release.run("adopted", "kimi_run.py", *words, "--save-logits", "logits.npy", env=env)
            cases[f"{layer}-{name}"] = {"words": words, "env": env, "sha256": logits_digest("logits.npy")}
    write_json(out / "logits.json", cases)


def outcome(release, root, script, words, env):
    result = json.loads(release.run(root, script, *words, "--json", env=env))
    logits = logits_digest("logits.npy") if "--save-logits" in words else None
    answer = {key: result[key] for key in ("ids", "setups") if key in result}
    return {"answer": answer, "logits": logits, "work": routed_positions(root)}


def record_saved(release, stored, name, first, again, env=None, interrupt_in=None, install="full"):
    """Keep the k3-state/ that the command `first` leaves, and what `again` gives with it and without it."""
    script, env = "kimi_run.py" if first[0].startswith("--") else "perplexity.py", {"K3_TRACE": "1"} | (env or {})
    root, folder = spare_root(stored / install), stored / "saved" / name
    release.run(root, script, *first, env=env, interrupt_in=interrupt_in)
    shutil.copytree(root / "k3-state", folder / "k3-state")
    resumed = outcome(release, spare_root(stored / install, folder), script, again, env)
    afresh = outcome(release, spare_root(stored / install), script, again, env)
    assert resumed["work"] < afresh["work"], (name, resumed, afresh)
    command = {"install": install, "script": script, "words": again, "env": env}
    write_json(folder / "case.json", command | {"resumed": resumed, "afresh": afresh})


FINISHED = ["--prompt", TEXT, "--max-new", "1"]
LONGER = ["--prompt", TEXT + " Why?", "--max-new", "3", "--save-logits", "logits.npy"]
SAMPLED = ["--temperature", "1.5", "--max-new", "10"]  # with no seed, so only the journal knows this reply
REPLY = ["--prompt", TEXT, *SAMPLED]
LAYERS = 4


def record_saved_text(release, stored):
    record_saved(release, stored, "finished", FINISHED, LONGER)
    record_saved(release, stored, "in-a-pass", LONGER, LONGER, interrupt_in=2)
    record_saved(release, stored, "reply", REPLY, REPLY, {"K3_SPINE": "int8"}, 5 * LAYERS + 2)


def record_saved_choices(release, stored):
    in_reply, lossy = 5 * LAYERS + 2, {"K3_SPINE": "int4", "K3_APPROX": "1", "K3_EXPERTS": "1"}
    record_saved(release, stored, "lossy", REPLY, REPLY, lossy, in_reply)
    record_saved(release, stored, "moonshot", REPLY, REPLY, {"K3_MODELING": "moonshot", "K3_SPINE": "packed"}, in_reply)
    record_saved(release, stored, "k3.1", REPLY, REPLY, None, in_reply, "k3.1")
    picture = ["--image", PICTURE.name, "--prompt", "What?", "--think-tokens", "20", *SAMPLED]
    record_saved(release, stored, "picture", picture, picture, None, in_reply)
    record_saved(release, stored, "scoring", ["text.txt"], ["text.txt"], None, 3)
    drafts = {"K3_SPEC": "1", "K3_DRAFT_TOKENS": "2"}
    record_saved(release, stored, "drafter", FINISHED, LONGER, drafts)
    record_saved(release, stored, "drafter-in-a-pass", LONGER, LONGER, drafts, 2)


def record_install(release, stored, hub, spines, *flags):
    release.run(stored / "full", "setup_k3.py", "--full", "--min-free-gb", 0, *flags, env=hub)
    digests = {}
    for spine in spines:
        if spine != "bf16":
            release.run(stored / "full", "convert_spine_int8.py", *(() if spine == "int8" else ("--to", spine)))
        release.run(spare_root(stored / "full"), "kimi_run.py", *LONGER, env={"K3_SPINE": spine})
        digests[spine] = logits_digest("logits.npy")
    write_json(stored / "spines.json", {"words": LONGER, "sha256": digests})


def record_batches(release, stored):
    folder, root, env = stored / "batch", spare_root(stored / "full"), {"K3_STATE_GB": "0"}
    folder.mkdir()
    shutil.copy(PICTURE, folder)
    messages = [{"role": "user", "content": "Où est Titan ?"}]
    bodies = {
        "/v1/completions": {"prompt": "Saturn", "max_tokens": 3},
        "/v1/chat/completions": {"messages": messages, "max_tokens": 3, "temperature": 1, "seed": 5},
        "/v1/responses": {"input": "Rhea", "max_output_tokens": 3},
        "/v1/messages": {"messages": messages, "max_tokens": 3},
    }
    rows = [{"custom_id": f"row-{n}", "url": url, "body": body} for n, (url, body) in enumerate(bodies.items())]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "in.csv").write_text(
        f'id,prompt,image,max_tokens\na,"=Titan, ""土星""",,3\nb,What?,{PICTURE.name},3\nc,Rhea,,3\nd,Iapetus,,3\n'
    )
    for kind in ("jsonl", "csv"):
        words = "batch.py", folder / f"in.{kind}", "--parallel", 1, "--output"
        release.run(root, *words, folder / f"finished.{kind}", env=env)
        release.run(root, *words, folder / f"half.{kind}", env=env, interrupt_in=7 * LAYERS)


def record_perplexity(release, stored, out):
    """A comparison, stopped when the reference has scored all four passages and the other set-up one."""
    words = ["text.txt", "--window", "6", "--max-tokens", "16", "--compare", "bf16", "int8"]
    root, env = spare_root(stored / "full"), {"K3_STATE_GB": "0", "K3_TRACE": "1", "K3_PASS_TOKENS": "5"}
    release.run(root, "perplexity.py", *words, env=env, interrupt_in=5 * LAYERS + 2)
    shutil.copytree(root / "k3-meta" / "perplexity", out / "perplexity" / "k3-meta" / "perplexity")
    resumed = outcome(release, spare_root(stored / "full", out / "perplexity"), "perplexity.py", words, env)
    afresh = outcome(release, spare_root(stored / "full"), "perplexity.py", words, env)
    write_json(out / "perplexity" / "case.json", {"words": words, "env": env, "resumed": resumed, "afresh": afresh})


def record_trace(release, stored):
    root = spare_root(stored / "full")
    release.run(root, "kimi_run.py", "--prompt", "Saturn", "--max-new", 4)
    trace = shutil.copy(root / "k3-meta" / "router_trace.jsonl", stored)
    report = json.loads(release.run(root, "trace_report.py", trace, "--json", "--output", "trace.png"))
    write_json(stored / "trace-report.json", report)


def call(url, method, path, body=None, headers=None):
    response = requests.request(method, url + path, json=body, headers=headers, timeout=120)
    assert response.ok, response.text
    return response.json() if "json" in response.headers["content-type"] else response.text


def poll(url, answer, condition):
    while not condition(response := call(url, "GET", f"/v1/responses/{answer}")):
        time.sleep(0.01)
    return response


def has_ended(response):
    return response["status"] not in ("queued", "in_progress")


def has_text(response):
    return sum(len(part["text"]) for item in response["output"] for part in item["content"]) >= 4


def record_routes(url, out):
    greedy = {"temperature": 0, "max_tokens": 2}
    chat = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
    calls = [
        ("GET", "/health", None),
        ("GET", "/v1/models", None),
        ("GET", "/v1/models/deltafin-kimi-k3", None),
        ("GET", "/tokenizer_info", None),
        ("POST", "/tokenize", chat),
        ("POST", "/detokenize", {"tokens": [72, 105]}),
        ("POST", "/v1/completions", {"prompt": "Hi", "logprobs": 1} | greedy),
        ("POST", "/v1/chat/completions", chat | greedy),
        ("POST", "/v1/messages", chat | greedy),
        ("POST", "/v1/messages/count_tokens", chat),
        ("POST", "/v1/responses/input_tokens", {"input": "Hi"}),
        ("POST", "/v1/responses", {"input": "Hi", "temperature": 0, "max_output_tokens": 2}),
        ("GET", "/v1/responses?limit=1", None),
        ("GET", "/v1/responses/ID", None),
        ("GET", "/v1/responses/ID/input_items", None),
        ("DELETE", "/v1/responses/ID", None),
    ]
    routes, answer = [], ""
    for method, path, body in calls:
        reply = call(url, method, path.replace("ID", answer), body)
        answer = reply["id"] if path == "/v1/responses" else answer
        routes.append({"method": method, "path": path, "body": body, "reply": reply})
    write_json(out / "routes.json", routes)


def record_recording(release, stored, url):
    Path("prompts.jsonl").write_text('{"prompt": "Saturn"}\n{"messages": [{"role": "user", "content": "Titan?"}]}\n')
    words = "prompts.jsonl", "--record", f"{url}/v1", "--max-new", 4, "--output", stored / "recording.jsonl"
    release.run("spare", "perplexity.py", *words)
    report = release.run("spare", "perplexity.py", stored / "recording.jsonl", "--json")
    write_json(stored / "recording-report.json", json.loads(report))


def record_conversation(url):
    """Three turns: one with a picture, and two versions of the turn after it."""
    first, picture = "1" * 16, "a" * 16
    image = base64.b64encode(PICTURE.read_bytes()).decode()
    call(url, "POST", "/page/files", {"id": picture, "name": "環.png", "file": image})
    later = {"conversation": first, "parent": first}
    turns = [
        {"id": first, "text": "What is this?", "files": [picture]},
        {"id": "2" * 16, "text": "Why?", **later},
        {"id": "3" * 16, "text": "Why not?", **later},
    ]
    for turn in turns:
        call(url, "POST", "/page/turns", turn | {"settings": {"system": "Be brief.", "effort": "none"}})
        poll(url, call(url, "GET", "/v1/responses")["data"][0]["id"], has_ended)
    call(url, "POST", f"/page/conversations/{first}/title", {"title": "土星"})
    export = call(url, "GET", f"/page/conversations/{first}/export.json")
    return {"id": first, "export": export}


def record_answers(release, stored, out):
    root, cap = spare_root(stored / "full"), {"K3_SERVER_MAX_TOKENS": "24"}
    picture = {
        "type": "input_image",
        "image_url": "data:image/png;base64," + base64.b64encode(PICTURE.read_bytes()).decode(),
    }
    with_picture = [{"role": "user", "content": [picture, {"type": "input_text", "text": "What is this?"}]}]
    with release.server(root, cap) as url:
        record_routes(url, out)
        record_recording(release, stored, url)
        conversation = record_conversation(url)

        def ask(**body):  # sampled with no seed, so only the stored answer knows its text
            return call(url, "POST", "/v1/responses", {"temperature": 1, "background": True} | body)["id"]

        ids = {"finished": ask(input="Où est 土星 ?", instructions="Be brief.", background=False)}
        ids["cancelled"] = ask(input="And then?", previous_response_id=ids["finished"])
        poll(url, ids["cancelled"], has_text)
        call(url, "POST", f"/v1/responses/{ids['cancelled']}/cancel")
        before = {name: poll(url, answer, has_ended) for name, answer in ids.items()}
        items = {name: call(url, "GET", f"/v1/responses/{answer}/input_items") for name, answer in ids.items()}
        ids["unfinished"] = ask(input=with_picture)
        assert not has_ended(poll(url, ids["unfinished"], has_text)) and before["cancelled"]["status"] == "cancelled"
        listed = [each["id"] for each in call(url, "GET", "/v1/responses")["data"]]
    shutil.copytree(root / "k3-answers", stored / "server" / "k3-answers")
    with release.server(spare_root(stored / "full", stored / "server"), cap) as url:
        call(url, "POST", f"/v1/responses/{ids['cancelled']}/resume")
        after = {name: poll(url, ids[name], has_ended) for name in ("cancelled", "unfinished")}
    expected = {"env": cap, "listed": listed, "before": before, "items": items, "after": after}
    write_json(stored / "answers.json", expected | {"conversation": conversation})


def main(latest, second, first, out):
    release, older, out = Release(latest), {"648e1a5": Release(second), "64904fa": Release(first)}, Path(out).resolve()
    SCRATCH.mkdir()
    os.chdir(SCRATCH)
    shutil.copy(PICTURE, ".")
    Path("text.txt").write_text(TEXT)
    (out / "3b5f2b4").mkdir(parents=True, exist_ok=True)
    record_interface(release, out / "3b5f2b4")
    record_logits(release, out / "3b5f2b4")

    release.python("-c", WRITE_CHECKPOINTS)
    stored = Path("3b5f2b4")
    with release.hub("k3.1") as hub:
        release.run(stored / "k3.1", "setup_k3.py", "--release", "k3.1", "--full", "--min-free-gb", 0, env=hub)
    with release.hub("k3") as hub:
        record_install(release, stored, hub, SPINES, "--drafter")
        release.run(stored / "share", "setup_k3.py", "--share", "1/2", "--min-free-gb", 0, env=hub)
        release.run(stored / "worker", "setup_k3.py", "--share", "2/2", "--worker", "--min-free-gb", 0, env=hub)
        for commit, each in older.items():
            record_install(each, Path(commit), hub, ("bf16", "int8"))
    for name in (PICTURE.name, "text.txt"):
        shutil.copy(name, stored)
    record_saved_choices(release, stored)
    record_batches(release, stored)
    record_perplexity(release, stored, out / "3b5f2b4")
    record_trace(release, stored)
    record_answers(release, stored, out / "3b5f2b4")
    for commit, each in ({"3b5f2b4": release} | older).items():
        record_saved_text(each, Path(commit))
        (out / commit).mkdir(exist_ok=True)
        pack(commit, out / commit / "stored.tar.xz")
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main(*sys.argv[1:])
