import pytest

import faulty_gloo
from deltafin import pool, processes
from installing import hub  # noqa: F401
from poolkit import WorkerProcess


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(pool, "RETRY_S", 0.05)


@pytest.fixture
def head_orders(tmp_path, monkeypatch):
    """The head's gloo is that of faulty_gloo.py, and obeys files in this folder."""
    monkeypatch.setattr(processes, "start_function", faulty_gloo.starter(tmp_path))
    return tmp_path


@pytest.fixture(scope="session")
def second(tmp_path_factory):
    """Share 2 of 3, on the scalar kernel. It caches nothing, so every order takes effect."""
    with WorkerProcess(
        tmp_path_factory.mktemp("second"), "2/3", {"K3_KERNEL": "scalar"}, cache_experts=False
    ) as worker:
        yield worker


@pytest.fixture(scope="session")
def third(tmp_path_factory):
    """Share 3 of 3. It sends its results five rows at a time."""
    with WorkerProcess(tmp_path_factory.mktemp("third"), "3/3", piece_bytes=2000) as worker:
        yield worker
