"""Using the page in a real Chromium, as a person would. The fixtures `browser` and `visit` are in page/conftest.py."""

import shutil

import pytest

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright, which `make test-slow` installs")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
IN_CHROMIUM = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium (Debian's package chromium)")]

LOOPBACK_ONLY = [
    "--host-resolver-rules=MAP studio.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
]
PHONE = {"viewport": {"width": 320, "height": 740}, "has_touch": True, "is_mobile": True}
PHONE_ON_ITS_SIDE = PHONE | {"viewport": {"width": 844, "height": 320}}


def box(page):
    return page.get_by_role("textbox", name="Message")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).last


def say(page, text):
    box(page).fill(text)
    button(page, "Send").click()


def expect_answers(page, *answers):
    expect(page.locator(".prose")).to_have_text(list(answers))
    expect(button(page, "Send")).to_be_visible()


def tab_to(page, name, key="Tab"):
    for _ in range(40):
        page.keyboard.press(key)
        if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText").strip() == name:
            return
    pytest.fail(f"the keyboard does not reach {name!r}")


def choose(page, **files):
    """Through the button, as a user does. The keywords are the files' names."""
    with page.expect_file_chooser() as chooser:
        button(page, "Add a picture or a document").press("Enter")
    chooser.value.set_files([{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()])


def open_id(page):
    return page.url.partition("#")[2]


def another_tab(page, address=None):
    tab = page.context.new_page()
    tab.goto(address or page.url)
    expect(tab.locator("#badge")).to_be_visible()
    return tab
