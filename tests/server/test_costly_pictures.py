"""Pictures that are built to cost much, through a real server under K3_RAM_GB."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from deltafin.text.parts import picture_part
from serving import Server, user
from support import wait_for
from visionkit import copy_mini_vision, encoded, jpeg_with_a_scan_for_each_colour, jpeg_with_repeated_scans, noise


@pytest.mark.slow
def test_a_costly_picture_is_refused_or_holds_up_neither_another_client_nor_a_shutdown(tmp_path):
    def post(data):
        return server.post("/tokenize", {"messages": user([picture_part(data)])})

    def decoding():
        return [child for child in process.children() if child.memory_info().rss > 100 << 20]

    model = copy_mini_vision(tmp_path / "model")
    with ThreadPoolExecutor() as clients, Server(tmp_path, "--model", model, env={"K3_RAM_GB": "1"}) as server:
        process = psutil.Process(server.ready().process.pid)
        for data, words in [
            (jpeg_with_a_scan_for_each_colour(15_000), "is too large for the memory"),
            (jpeg_with_repeated_scans(30_000), "has over 100 scans"),
        ]:
            refusal = post(data)
            assert refusal.status_code in (400, 413) and words in refusal.text and not decoding()

        slow = clients.submit(post, jpeg_with_repeated_scans(90, side=8000))
        (child,) = wait_for(decoding)
        child.send_signal(signal.SIGSTOP)  # so that it is slow on any machine
        try:
            assert post(encoded(noise(30, 30))).ok and not slow.done()
            assert server.stop() == 0 and slow.result().status_code == 503 and not child.is_running()
        finally:
            if child.is_running():
                child.kill()
        assert "Traceback" not in server.log
