import pytest

from chatting import PageServer


@pytest.fixture(scope="session")
def toy_server(tmp_path_factory):
    """As on a LAN: it has a key and a name, though the name only ever leads to loopback."""
    flags = ["--demo", "--parallel", 1, "--allow-host", "studio.test"]
    with PageServer(tmp_path_factory.mktemp("page"), *flags, key="sesame") as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture
def toy(toy_server):
    """The shared server, which writes one answer at a time and has no conversation."""
    yield toy_server
    for conversation in toy_server.do("sync")["conversations"]:
        assert toy_server.call("DELETE", f"conversations/{conversation['id']}").ok
    toy_server.release()
    toy_server.wait_until_idle()
