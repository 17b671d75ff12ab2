import threading
from types import SimpleNamespace

import pytest

from deltafin.hub import client
from deltafin.hub.transport import Retry


@pytest.mark.parametrize(("worked_s", "survives"), [(1, False), (3600, True)])
def test_a_burst_of_wrong_answers_ends_only_a_download_that_has_hardly_worked(worked_s, survives, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(client, "_MAX_PAUSE_S", 0)
    policy = client.RetryPolicy(SimpleNamespace(host="host", has_answered=True), float("inf"))
    policy.call(lambda: None, threading.Event())
    clock.now = worked_s

    def refused_for_a_minute():
        clock.now += 1
        if clock.now < worked_s + 60:
            raise Retry("refuses it (403)")
        return "served"

    if survives:
        assert policy.call(refused_for_a_minute, threading.Event()) == "served"
    else:
        with pytest.raises(client.GaveUp, match="403"):
            policy.call(refused_for_a_minute, threading.Event())
