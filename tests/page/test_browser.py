"""Asking and reading in a real Chromium."""

import json
import re

from brakes import READ_FAILURE
from browsing import IN_CHROMIUM, PHONE, box, button, expect, expect_answers, open_id, say
from chatting import FRANCE, MOONS, PARIS, SATURN, PageServer

pytestmark = IN_CHROMIUM

CODE = "def greet(name):\n\treturn f'<b>{name}</b>'  # " + "a long line " * 20 + "\n"
WIDE_TABLE = "| " + " | ".join(f"Column_{n}" for n in range(12)) + " |\n" + "|---" * 12 + "|\n"


def test_a_new_user_asks_the_toy_and_manages_the_conversation(toy, visit):
    page = visit(toy)
    expect(page.get_by_role("heading", name="This is a toy, not Kimi K3")).to_be_visible()
    button(page, SATURN).click()
    expect_answers(page, MOONS)
    expect(page.get_by_text("Titan is 5150 km")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Titan is 5150 km")).to_be_visible()

    page.get_by_label("Effort").select_option("None")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.1")
    button(page, "Done").click()
    box(page).fill(FRANCE)
    expect(page.get_by_text(re.compile("tokens to read, since .* changed: about"))).to_be_visible()
    button(page, "Send").click()
    expect_answers(page, MOONS, PARIS)
    assert toy.thread(open_id(page))["settings"] == {
        "system": "Be brief.",
        "effort": "none",
        "temperature": 0.1,
    }

    button(page, "Rename, export or delete").click()
    button(page, "Rename").click()
    page.get_by_label("Title").fill("Moons/月")
    page.keyboard.press("Enter")
    expect(page).to_have_title("Moons/月 · Deltafin")
    files = {}
    for form in ("JSON", "Markdown"):
        button(page, "Rename, export or delete").click()
        with page.expect_download() as download:
            button(page, f"Export as {form}").click()
        files[form] = download.value.path().read_text()
    assert [message["content"] for message in json.loads(files["JSON"])] == ["Be brief.", SATURN, MOONS, FRANCE, PARIS]
    assert files["Markdown"].startswith("# Moons/月")
    button(page, "Rename, export or delete").click()
    button(page, "Delete").click()
    button(page.get_by_role("dialog"), "Delete").click()
    expect(page.get_by_text("Your conversations will be listed here.")).to_be_visible()
    expect(page.locator("#problem")).to_be_hidden()


def test_progress_the_queue_stop_and_continue_show_on_every_device(toy, visit):
    page = visit(toy)
    toy.hold_after(2)
    say(page, f"Quick question. {SATURN}")
    expect(page.get_by_text(re.compile(r"layer 2 of 4 · about .* until the answer starts"))).to_be_visible()
    expect(page.get_by_role("progressbar")).to_have_js_property("value", 0.5)
    phone = visit(toy, **PHONE)
    say(phone, FRANCE)
    expect(phone.get_by_text("Number 1 in the queue")).to_be_visible()
    expect(page.get_by_role("link", name=FRANCE)).to_contain_text("Waiting")

    toy.hold_after(18)
    expect(page.locator(".reasoning div")).to_be_visible()
    expect(page.get_by_text(re.compile("s a token|tokens a second"))).to_be_visible()
    button(page, "Stop").click()
    expect(page.get_by_text("Stopped.", exact=True)).to_be_visible()
    toy.release()
    expect_answers(phone, PARIS)
    button(phone, "Conversations").click()
    phone.get_by_role("link", name="Quick question").click()
    button(phone, "Continue").click()
    expect_answers(phone, MOONS)
    expect_answers(page, MOONS)


def test_the_title_and_a_notification_say_when_it_is_done(toy, visit):
    page = visit(toy, permissions=["notifications"])
    page.evaluate("""() => {
        document.hasFocus = () => false;
        window.notes = [];
        window.Notification = class extends Notification {
            constructor(heading, options) { super(heading, options); notes.push([heading, options.body]); }
        };
    }""")
    toy.hold_after(1)
    say(page, "Hello!")
    expect(page).to_have_title("Answering… Hello!")
    toy.release()
    expect(page).to_have_title("✓ Done: Hello!")
    assert page.evaluate("notes") == [["Your answer is ready", "Hello!"]]
    expect(page.locator("#announcer")).to_have_text("Done: Hello!")
    page.evaluate("delete document.hasFocus")
    expect(page).to_have_title("Hello! · Deltafin")


def test_a_phone_on_plain_http_asks_once_for_the_key_and_can_copy(toy, visit):
    answer = f"{'long' * 60}\n\n{WIDE_TABLE}\n```python\n{CODE}```"
    page = visit(toy, toy.plant([("private words", "", answer)]), "studio.test", unlock=False, **PHONE)
    for key in ("wrong", toy.key):
        page.get_by_label("API key", exact=True).fill(key)
        assert "private words" not in page.content()
        button(page, "Unlock").click()
        expect(page.get_by_text("did not accept" if key == "wrong" else "def greet")).to_be_visible()
    page.reload()
    assert page.evaluate("[isSecureContext, 'clipboard' in navigator]") == [False, False]
    for name, text in (("Copy the code", CODE), ("Copy the answer", answer)):
        button(page, name).click()
        box(page).fill("")
        box(page).press("ControlOrMeta+V")
        expect(box(page)).to_have_value(text)
    assert page.evaluate("[document.body, scroller, composer].map(element => element.scrollWidth)") == [320] * 3


def test_with_no_key_the_page_asks_for_the_token_and_open_brings_it(tmp_path, visit, browser):
    with PageServer(tmp_path, "--demo", "--open", env={"BROWSER": "true"}) as server:
        server.ready().plant([("private words", "", "An answer")])
        stranger = visit(server, unlock=False)
        expect(stranger.get_by_role("dialog")).to_contain_text("paste the text of the file k3-meta/server-token")
        stranger.get_by_label("Token", exact=True).fill("wrong")
        button(stranger, "Unlock").click()
        expect(stranger.get_by_text("did not accept that token")).to_be_visible()
        assert "private words" not in stranger.content()
        stranger.goto(f"{server.url}/#token={server.token}")
        expect(stranger.get_by_role("dialog")).to_have_count(0)

        redirect = server.root / "k3-meta" / f"open-{server.port}.html"
        with browser.new_context() as device:
            page = device.new_page()
            page.goto(redirect.as_uri())
            expect(page.get_by_role("link", name="private words")).to_be_visible()
            history = device.new_cdp_session(page).send("Page.getNavigationHistory")["entries"]
            assert not any(server.token in entry["url"] for entry in history) and device.cookies() == []
            button(page, "Forget the token on this device").click()
            expect(page.get_by_role("heading", name="This page needs the server's token")).to_be_visible()
        assert server.stop() == 0 and not redirect.exists()


def test_nothing_that_the_user_or_the_model_writes_is_run_or_fetched(toy, visit):
    text = "<img src=/x onerror=window.ran=1><script>window.ran=1</script> ![p](http://studio.test:1/p.png)"
    text += " [link](javascript:window.ran=1) <meta http-equiv=refresh content=0> <style>*{display:none}</style>"
    page = visit(toy, toy.plant([(text, text, text)]))
    expect(page.locator(".question")).to_have_text(text)
    expect(page.locator(".prose")).to_contain_text("<script>window.ran=1</script> Picture: p [link](javascript:")
    assert page.locator(":is(#turns, #conversations, h1) :is(img, script, style, meta)").count() == 0
    assert page.evaluate("window.ran") is None


def test_more_tabs_than_a_browser_has_connections_follow_one_answer(toy, visit):
    toy.hold_after(1)
    page = visit(toy, toy.send(f"Tell me: {SATURN}"))
    tabs = [page.context.new_page() for _ in range(6)]
    for tab in tabs:
        tab.goto(page.url)
        expect(button(tab, "Stop")).to_be_visible()
    toy.release()
    for tab in [page, *tabs]:
        expect_answers(tab, MOONS)


def test_two_hundred_turns_are_neither_sent_nor_drawn_again(toy, visit):
    exchanges = [(f"Message {n}", "Hmm. " * 200, f"Answer **{n}**\n\n```python\n{CODE}```") for n in range(200)]
    page = visit(toy, toy.plant(exchanges))
    expect(page.locator(".turn")).to_have_count(200)
    expect(page.get_by_text("Answer 199")).to_be_in_viewport()
    page.evaluate("""() => {
        window.changes = 0;
        const observer = new MutationObserver((records) => (changes += records.length));
        const all = {subtree: true, childList: true, attributes: true, characterData: true};
        for (const turn of [...turns.children].slice(0, -1)) observer.observe(turn, all);
    }""")
    with page.expect_response("**/sync") as news:
        box(page).press_sequentially("Hello")
    assert news.value.json()["thread"]["turns"] == [] and page.evaluate("changes") == 0


def test_an_engine_error_and_a_deletion_elsewhere_lose_no_text(toy, visit):
    page = visit(toy)
    toy.hold_after(20)
    say(page, f"Question: {SATURN}")
    expect(page.locator(".reasoning div")).to_be_visible()
    toy.fail_next_layer()
    expect(page.get_by_text(READ_FAILURE)).to_be_visible()
    expect(page.locator(".reasoning div")).to_contain_text("The user")
    button(page, "Continue").click()
    expect_answers(page, MOONS)
    box(page).fill("not yet sent")
    toy.call("DELETE", f"conversations/{open_id(page)}")
    expect(page.get_by_text("no longer on the server")).to_be_visible()
    expect(box(page)).to_have_value("not yet sent")


def test_an_answer_and_a_message_outlive_a_killed_server(tmp_path, visit):
    with PageServer(tmp_path, "--demo") as server:
        page = visit(server.ready())
        server.hold_after(20)
        say(page, SATURN)
        expect(page.locator(".reasoning div")).to_contain_text("The user")
    expect(page.get_by_text("The connection to the server is lost")).to_be_visible()
    expect(page.locator(".reasoning div")).to_contain_text("The user")
    other = page.context.new_page()
    with PageServer(tmp_path, "--demo", "--port", server.port, loading=True) as server:
        expect(page.get_by_text("Waiting for the model to load")).to_be_visible()
        other.goto(server.url)
        expect(other.get_by_text("The model is still loading")).to_be_visible()
        say(other, FRANCE)
        expect(other.get_by_text("This will be sent as soon as")).to_be_visible()
        address = page.url
        page.close()
        server.release()
        expect_answers(other, PARIS)
        expect(other.get_by_role("link", name=SATURN)).to_contain_text("New answer")
        other.goto(address)
        expect_answers(other, MOONS)


def test_the_raw_text_is_exactly_what_the_model_wrote_also_while_it_writes(toy, visit):
    answer = f"**Bold**  and $x^*$\n\n- 3x\n+ 2\n\n<b>\t{WIDE_TABLE}"
    page = visit(toy, toy.plant([("Show me", "", answer)]))
    button(page, "Raw text").click()
    expect(page.locator(".prose")).to_be_hidden()
    assert page.locator(".raw").inner_text() == answer
    button(page, "Raw text").click()
    expect(page.locator(".prose strong")).to_be_visible()

    toy.hold_after(12)
    page = visit(toy, toy.send(f"Please: {SATURN}", effort="none"))
    button(page, "Raw text").click()
    expect(button(page, "Stop")).to_be_visible()
    toy.release()
    expect(page.locator(".raw")).to_have_text(MOONS)


def test_settings_belong_to_the_conversation_and_a_refused_one_changes_nothing(toy, visit):
    page = visit(toy, conversation := toy.plant([(SATURN, "", MOONS)]))
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.1")
    page.keyboard.press("Escape")
    button(page, "Settings (changed)").click()
    page.get_by_label("Temperature").fill("")
    page.keyboard.type("2.5\n")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    page.get_by_label("Effort").select_option("None")
    button(page, "Edit").click()
    say(page, FRANCE)
    expect_answers(page, PARIS)
    button(page, "Earlier version").click()
    expect_answers(page, MOONS)
    with page.expect_request("**/turns") as request:
        say(page, FRANCE)
    sent = request.value.post_data_json
    assert (sent["parent"], sent["settings"]) == (
        conversation,
        {"system": "Be brief.", "effort": "none", "temperature": 0.1},
    )


def test_that_the_server_cannot_be_reached_is_said_only_until_it_is_back(toy, visit):
    page = visit(toy, toy.plant([(SATURN, "", MOONS)]))
    expect_answers(page, MOONS)
    page.context.set_offline(True)
    button(page, "Regenerate").click()
    expect(page.get_by_text("cannot be reached")).to_be_visible()
    page.context.set_offline(False)
    expect(page.get_by_text("cannot be reached")).to_be_hidden()
