import re

import pytest

from chatting import PageServer

PATIENCE_MS = 60_000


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
    for conversation in toy_server.do("sync", listed=10**6)["conversations"]:
        assert toy_server.call("DELETE", f"conversations/{conversation['id']}").ok
    toy_server.release()
    toy_server.wait_until_idle()


@pytest.fixture(scope="module")
def browser():
    """Every name but the test's own fails to resolve. Playwright holds the event loop, so it may not outlast a file."""
    from browsing import CHROMIUM, LOOPBACK_ONLY, expect, playwright

    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=LOOPBACK_ONLY)


@pytest.fixture
def visit(browser):
    """Opens the page on a new device. No script may fail, break the policy or ask another host."""
    devices, faults = [], []

    def open_page(server, conversation="", host="127.0.0.1", unlock=True, **options):
        address = f"http://{host}:{server.port}/"
        devices.append(device := browser.new_context(**options))
        device.set_default_timeout(PATIENCE_MS)
        device.on("weberror", lambda event: faults.append(event.error))
        device.on("console", lambda line: re.search("Policy|Trusted", line.text) and faults.append(line.text))
        device.on("request", lambda sent: sent.url.removeprefix("blob:").startswith(address) or faults.append(sent.url))
        page = device.new_page()
        page.goto(f"{address}#{conversation}")
        if unlock:
            page.get_by_label("API key" if server.key else "Token", exact=True).fill(server.key or server.token)
            page.keyboard.press("Enter")
            page.get_by_role("dialog").wait_for(state="hidden")
        return page

    yield open_page
    for device in devices:
        device.close()
    assert faults == []
