"""What start-up says about the page's address."""

import os
import stat
import sys
from types import SimpleNamespace

import pytest

from deltafin.server.guards import Token
from deltafin.server.process import announce_page
from deltafin.settings import Settings
from support import wait_for


def bound_to(address):
    return SimpleNamespace(getsockname=lambda: (address, 8000))


@pytest.mark.parametrize(
    ("address", "said"),
    [
        ("::1", "http://[::1]:8000/\n"),
        ("0.0.0.0", "http://127.0.0.1:8000/ (on another device"),
        ("::", "http://[::1]:8000/ (on another device"),
    ],
)
def test_the_address_is_one_that_a_browser_can_open(address, said, capsys):
    with announce_page(bound_to(address), None, False, Settings.from_env()):
        assert said in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac always has a desktop")
def test_open_says_so_where_there_is_no_desktop(monkeypatch):
    warnings = []
    monkeypatch.setattr("deltafin.console.warn", warnings.append)
    with announce_page(bound_to("127.0.0.1"), None, True, Settings.from_env({})):
        assert "open http://127.0.0.1:8000/ yourself" in wait_for(lambda: warnings)[0]


def test_the_token_is_printed_to_a_terminal_or_a_private_log_and_to_no_other(tmp_path, monkeypatch):
    token, log = Token(tmp_path), tmp_path / "log"

    def printed(target):
        with open(target, "w") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            return token.printable("http://127.0.0.1:8000/")

    (screen, terminal), (reader, pipe) = os.openpty(), os.pipe()
    log.touch(0o600)
    assert printed(terminal) == printed(log) == f"http://127.0.0.1:8000/#token={token.text}"
    log.chmod(0o644)
    assert printed(pipe) == printed(log) == f"http://127.0.0.1:8000/ (it asks for the token in {token.path})"
    os.close(screen)
    os.close(reader)


def test_the_token_lasts_unless_it_is_damaged_or_others_could_read_it(tmp_path):
    first = Token(tmp_path)
    assert Token(tmp_path).text == first.text and stat.S_IMODE(first.path.stat().st_mode) == 0o600
    first.path.chmod(0o644)
    assert Token(tmp_path).text != first.text
    first.path.write_text("\n")
    assert len(Token(tmp_path).text) == len(first.text)


def test_a_token_that_cannot_be_kept_is_printed_anywhere(tmp_path, capsys):
    (tmp_path / "file").touch()
    token = Token(tmp_path / "file" / "k3-meta")
    assert token.text in token.printable("/") and "cannot keep the page's token" in capsys.readouterr().err
