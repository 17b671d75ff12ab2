"""A short pass over the page's main jobs in Firefox, which Playwright cannot drive, through its Marionette port."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from chatting import FRANCE, PARIS, plain
from documentkit import pdf, words
from support import wait_for

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FIREFOX, reason="needs Firefox (Debian's package firefox-esr)")]

PREFERENCES = {
    "marionette.port": 0,
    "network.dns.disabled": True,  # so it can reach only an address that it is given
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.trr.mode": 5,
}
ENTER, ESCAPE, CONTROL, LEFT, UP = "\ue007", "\ue00c", "\ue009", "\ue012", "\ue013"
ANSWER = "Let $x^*$ solve\n\n$$\nx^2\n- 3x\n+ 2 = 0\n$$\n\n1. **土星**\n   - has rings\n\n```python\nprint(1)\n```"


class Firefox:
    """A message is its length, a colon and JSON."""

    def __init__(self, connection):
        self._file = connection.makefile("rwb")
        self._receive()
        self.do("NewSession")

    def _receive(self):
        length = b"".join(iter(lambda: self._file.read(1) or b":", b":"))
        return json.loads(self._file.read(int(length)))

    def do(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._file.write(b"%d:%s" % (len(message), message))
        self._file.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result.get("value")

    def value(self, expression):
        return self.do("ExecuteScript", script=f"return {expression}", args=[])

    def until(self, selector, text=""):
        """The id of the last visible element that has this text, once there is one."""
        test = f"(each) => each.checkVisibility() && (each.value || each.textContent).includes({json.dumps(text)})"
        search = f"[...document.querySelectorAll({json.dumps(selector)})].findLast({test})"
        return next(iter(wait_for(lambda: self.value(search), 30).values()))

    def click(self, selector, text=""):
        self.do("ElementClick", id=self.until(selector, text))

    def type(self, selector, keys):
        self.do("ElementSendKeys", id=self.until(selector), text=keys)


@pytest.fixture
def firefox(tmp_path):
    (profile := tmp_path / "profile").mkdir()
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", profile]
    process = subprocess.Popen(command, env={"HOME": str(tmp_path), "PATH": os.environ["PATH"]})
    try:
        port = wait_for(lambda: (file := profile / "MarionetteActivePort").exists() and file.read_text())
        with socket.create_connection(("127.0.0.1", int(port)), 60) as connection:
            yield Firefox(connection)
    finally:
        process.kill()
        process.wait()


def test_firefox_searches_typesets_edits_asks_and_takes_files(toy, firefox, tmp_path):
    toy.plant([("Solve it", "Hmm.", ANSWER)])
    firefox.do("Navigate", url=toy.url)
    firefox.type("#key", toy.key + ENTER)
    firefox.until("#conversations a")
    firefox.type("#message", f"a draft{CONTROL}k")
    firefox.type("#search:focus", f"土星{ENTER}")
    firefox.until(".prose math", "3")
    assert firefox.value("String(getSelection())") == "土星"
    firefox.click("[data-action=raw]")
    firefox.until(".raw", ANSWER)

    firefox.click("[data-action=edit]")
    for keys in (f"{CONTROL}a", FRANCE, ESCAPE):
        firefox.type("#message", keys)
    firefox.click("#resume-edit")
    firefox.type("#message", ENTER)
    firefox.until(".prose", PARIS)
    firefox.until("#send")
    firefox.type("#message", UP)
    firefox.type(".turn:focus", LEFT)
    firefox.until(".versions", "1 of 2")

    firefox.do("Back")
    firefox.do("Refresh")
    firefox.until("#message", "a draft")
    chooser = next(iter(firefox.value("document.getElementById('chooser')").values()))
    for name, data in {"red.png": plain("red"), "paper.pdf": pdf(words("Titan"), words("Rhea"))}.items():
        (tmp_path / name).write_bytes(data)
        firefox.do("ElementSendKeys", id=chooser, text=str(tmp_path / name))
    firefox.until("#tray canvas[data-state=shown]")
    firefox.until("#tray .document", "2 pages")
    firefox.until("#estimate", "for the files")
