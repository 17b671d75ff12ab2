import warnings

import pytest

import support
from serving import Server


@pytest.fixture(autouse=True)
def allow_legacy_completions():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)  # all that OpenAI's SDK says of that route


@pytest.fixture(scope="session")
def mini_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("mini"), "--model", support.MINI, "--queue", 0) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture
def mini(mini_server):
    """The shared server on the random mini model, which serves one request at a time, and is free."""
    mini_server.wait_until_idle()
    return mini_server


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("demo"), "--demo") as server:
        yield server.ready()
        assert "Traceback" not in server.log
