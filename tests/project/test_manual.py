"""The manual's links, commands, settings and versions are true."""

import re
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from deltafin import commands, packages, settings_file
from deltafin.answers import store
from deltafin.checkpoint.folder import MAP_VERSION
from deltafin.commands import service_job
from deltafin.doctor.setup import PLAN_VERSION
from deltafin.engine import cost
from deltafin.engine.cache import folder, journal, snapshot
from deltafin.install import manifest, spine_file
from deltafin.quality import evaluation, passages
from deltafin.server.page import conversations
from deltafin.settings import FIELDS
from demo_training import command as training
from support import REPO, TOOLS

PAGES = sorted([*REPO.glob("README*.md"), *REPO.glob("docs/*.md"), *REPO.glob("demo_training/*.md")])
PAGES += [REPO / "CHANGELOG.md"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))

FENCED = re.compile(r"^ *```(\w*).*\n((?s:.*?))^ *```", re.MULTILINE)
COMMAND = re.compile(
    r"""(?: python[\d.]*\ tools/(\w+)\.py                       # a script,
          | (?:^|[|;&(])\ *(?:\w+=\S+\ +)*(?:\S+/bin/)?deltafin(?=\ ) )  # or `deltafin` where a command starts,
        ((?: "(?:\\.|[^"\\])*" | '[^']*' | (?!\d>)[^\n|;&<>()"'] )*)  # and its words, up to the shell's next operator
    """,
    re.MULTILINE | re.VERBOSE,
)


def test_the_readme_lists_every_page():
    readme = (REPO / "README.md").read_text()
    assert [page.name for page in REPO.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def leads_somewhere(page, target, anchor=""):
    path = page.parent / target if target else page
    if not (anchor and path.is_file()):
        return path.exists()
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text()), re.MULTILINE)
    return anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, *link)] == []


def test_the_pages_that_the_source_names_exist():
    sources = [path for path in TOOLS.rglob("*") if path.suffix in (".py", ".c", ".h", ".metal", ".js", ".html", ".sh")]
    sources += [*REPO.glob("demo_training/*.py"), *REPO.glob("tests/*/*.py"), REPO / "Makefile"]
    named = {link for path in sources for link in re.findall(r"docs/([\w-]+\.md)(?:#([\w-]+))?", path.read_text())}
    assert ("settings.md", "") in named
    assert [link for link in named if not leads_somewhere(REPO / "docs" / "settings.md", *link)] == []


@each_page
def test_every_setting_that_is_named_exists(page):
    assert set(re.findall(r"\b(?:K3|DELTAFIN)_[A-Z0-9_]+\b(?!\*)", page.read_text())) - set(FIELDS) == set()


def test_the_table_of_formats_has_the_versions_of_the_code():
    page = (REPO / "docs" / "formats.md").read_text()
    table = {name: int(version) for name, version in re.findall(r"^\| \[(.+?)\].* \| (\d+) \|$", page, re.MULTILINE)}
    del table["Batch's output"], table["Page's token"]  # the form of each is its version, so the code has no number
    script = (TOOLS / "deltafin" / "server" / "page" / "static" / "storage.js").read_text()
    assert table == {
        "Install": manifest.VERSION,
        "Manifest of a share or worker": manifest.SHARED_VERSION,
        "Manifest with 2-bit layers": manifest.TWO_BIT_VERSION,
        "Int4 spine": spine_file.INT4_VERSION,
        "Setup's plan": PLAN_VERSION,
        "Snapshot": snapshot.STATE_FILE.version,
        "Drafter's side file": snapshot.SIDE_FILE.version,
        "Journal": journal.VERSION,
        "Kept answers": len(store.MIGRATIONS),
        "Conversations": len(conversations.MIGRATIONS),
        "Browser's storage": int(re.search(r'const PREFIX = "deltafin\.(\d+)\."', script)[1]),
        "Perplexity's progress": evaluation.VERSION,
        "Recorded answers": passages.RECORDING_VERSION,
        "Settings": settings_file.VERSION,
        "Service": service_job.VERSION,
        "Header cache": MAP_VERSION,
        "Costs of a pass": cost.VERSION,
        "Uses of snapshots": folder.USES_VERSION,
    }


def commands_in(text):
    """Each command in a page's code blocks, as its script's name (empty for `deltafin`) and its words."""
    code = [block for _, block in FENCED.findall(text)] + re.findall(r"^    .*", FENCED.sub("", text), re.MULTILINE)
    return [(script, shlex.split(words)) for script, words in COMMAND.findall("\n".join(code).replace("\\\n", " "))]


@pytest.fixture
def refused(monkeypatch):
    """Gives the commands of a text that their own parsers refuse. It runs none of them."""
    monkeypatch.setattr(packages, "version_problem", lambda engine: None)
    monkeypatch.setitem(sys.modules, "demo_training.training", SimpleNamespace(Rounds=slice, train=lambda *_: None))

    def parse(script, words):
        if script == "train_demo":
            monkeypatch.setattr(sys, "argv", [script, *words])
            return training.main()
        verb = re.search(r'main\("(\w+)"\)', (TOOLS / f"{script}.py").read_text())[1] if script else None
        verb, _, arguments = commands._parse(verb, words)
        if verb == "service" and arguments.action == "install":  # it hands its options on to the server or the worker
            words = [word for word in arguments.words if word != "--keep-awake"]
            service_job.parse_words(words.pop(0) if words and words[0] in service_job.COMMANDS else "server", words)

    def is_refused(command):
        try:
            parse(*command)
        except SystemExit as stop:
            return stop.code != 0  # --help ends with 0
        except FileNotFoundError:
            return True
        return False

    return lambda text: list(filter(is_refused, commands_in(text)))


@each_page
def test_every_command_parses(page, refused):
    assert refused(page.read_text()) == []


@pytest.mark.parametrize(
    "line",
    [
        "cat a.txt | ./venv/bin/python tools/kimi_run.py --prompt 'a | b' \\\n  {} 2> log",
        "K3_SPEC=0 deltafin doctor {} > report.json",
        "deltafin service install --keep-awake --port 80 {}",
        "./venv/bin/python tools/train_demo.py {}",
    ],
)
def test_a_wrong_option_would_be_noticed(line, refused):
    block = f"```sh\n{line}\n```\n"
    assert [len(refused(block.format(option))) for option in ("", "--no-such-option")] == [0, 1]


def words_run_by(shell_command, script, home):
    """Paste a script into a shell in which every program only notes its arguments."""
    stub = '#!/bin/sh\nprintf "%s\\n" "${0##*/}" "$@" >>"$HOME/words"\n'
    lines = [line.split() for line in script.replace("\\\n", " ").splitlines() if line.strip()]
    for program in {next((word for word in line if "=" not in word), "true") for line in lines}:
        path = home / program if "/" in program else home / "bin" / program
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(stub)
        path.chmod(0o755)
    (home / "words").write_text("")
    environment = {"PATH": str(home / "bin"), "HOME": str(home), "PS1": "", "PS2": ""}
    subprocess.run(shell_command, input=script, text=True, cwd=home, env=environment, capture_output=True, timeout=60)
    return (home / "words").read_text()


@pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")
def test_every_command_block_means_the_same_pasted_into_interactive_zsh(tmp_path):
    """A Mac's shell has no comments, expands `!`, and refuses a pattern that matches no file."""

    def differs(script):
        zsh, sh = [shutil.which("zsh"), "-f", "-i", "+o", "zle", "+m"], [shutil.which("sh")]
        return words_run_by(zsh, script, tmp_path) != words_run_by(sh, script, tmp_path)

    assert all(map(differs, ["pip list  # a comment\n", "pip install deltafin[server]\n", 'ask "Hello!"\n']))
    blocks = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    indented = [
        f"{line}\n"
        for page in PAGES
        for line in re.findall(r"^    ((?:\./venv|deltafin|make).*)", page.read_text(), re.MULTILINE)
    ]
    assert len(blocks) > 15 and list(filter(differs, blocks + indented)) == []
