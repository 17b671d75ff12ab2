"""In Chromium, nothing that is typed is lost to a key, a click, another device or a lost connection."""

import json

import pytest

from browsing import IN_CHROMIUM, another_tab, box, button, expect, expect_answers, open_id, say
from chatting import FRANCE, MOONS, PARIS, SATURN, plain

pytestmark = IN_CHROMIUM

# In the browser, so that a busy machine cannot make two single clicks of a double one.
CLICK_WHEN_SHOWN = """async ([ids, detail]) => {
    const [first, second] = ids.map((id) => document.getElementById(id));
    first.click();
    while (second.hidden) await new Promise(requestAnimationFrame);
    second.dispatchEvent(new MouseEvent("click", {detail, bubbles: true, cancelable: true}));
}"""


def test_the_enter_that_confirms_a_conversion_sends_nothing_and_a_draft_survives(toy, visit):
    page = visit(toy)
    input_method = page.context.new_cdp_session(page)
    box(page).focus()
    input_method.send("Input.imeSetComposition", {"text": "こんにちは", "selectionStart": 5, "selectionEnd": 5})
    page.wait_for_event("response")  # an update in the middle must leave the composition alone
    input_method.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    input_method.send("Input.insertText", {"text": "こんにちは"})
    as_in_safari = {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229}
    input_method.send("Input.dispatchKeyEvent", as_in_safari)
    page.wait_for_event("response")
    page.reload()
    expect(box(page)).to_have_value("こんにちは")
    assert toy.do("sync")["conversations"] == []
    box(page).press("Enter")
    expect_answers(page, "こんにちは、世界！ 🪐")
    expect(box(page)).to_have_value("")


def test_a_message_whose_reply_was_lost_is_asked_once(toy, visit):
    page = visit(toy)
    page.route("**/turns", lambda route: route.fetch() and route.abort(), times=1)
    say(page, SATURN)
    expect_answers(page, MOONS)
    expect(box(page)).to_have_value("")
    assert len(toy.do("sync")["conversations"]) == 1


def test_what_is_typed_while_a_message_is_on_its_way_stays_in_the_box(toy, visit):
    page = visit(toy)
    page.route("**/turns", lambda route: (page.keyboard.type("And then"), route.continue_()), times=1)
    box(page).fill(SATURN)
    box(page).press("Enter")
    expect_answers(page, MOONS)
    expect(box(page)).to_have_value("And then")


@pytest.mark.parametrize("count", [2, 1], ids=["a mouse", "a finger, whose taps are not counted"])
def test_a_double_click_on_send_or_stop_is_one_action(toy, visit, count):
    def click_twice(first, second):
        button(page, first).click(trial=True)
        page.evaluate(CLICK_WHEN_SHOWN, [[first.lower(), second.lower()], count])
        expect(button(page, second)).to_be_enabled()

    page = visit(toy, conversation := toy.plant([(FRANCE, "", PARIS)]))
    toy.hold_after(0)
    box(page).fill(SATURN)
    click_twice("Send", "Stop")
    assert toy.thread(conversation)["turns"][-1]["status"] in ("queued", "in_progress")
    box(page).fill("half a thou")
    click_twice("Stop", "Send")
    expect(box(page)).to_have_value("half a thou")
    expect(button(page, "Continue")).to_be_visible()


def test_an_edit_is_kept_through_escape_cancel_another_edit_and_a_reload(toy, visit):
    def edit(number):
        page.get_by_role("button", name="Edit", exact=True).nth(number).click()

    page = visit(toy, toy.plant([("One", "", "1"), ("Two", "", "2")]))
    box(page).fill("a draft")
    edit(0)
    page.keyboard.press("Escape")
    expect(page.locator("#paused")).to_be_hidden()
    edit(0)
    box(page).fill("One, changed")
    page.keyboard.press("Escape")
    expect(box(page)).to_have_value("a draft")
    button(page, "Go on editing").click()
    edit(1)
    expect(page.locator("#paused")).to_contain_text("One, changed")
    box(page).fill("Two, changed")
    button(page, "Cancel").click()
    page.reload()
    for number, text in enumerate(["One, changed", "Two, changed"]):
        edit(number)
        expect(box(page)).to_have_value(text)
    button(page, "Discard").click()
    expect(page.locator("#paused")).to_be_hidden()
    say(page, FRANCE)
    expect(page.locator(".question")).to_have_text(["One", FRANCE])
    expect(box(page)).to_have_value("a draft")


def test_a_message_that_waited_offline_does_not_hide_another_devices_turn(toy, visit):
    page = visit(toy, conversation := toy.plant([("Hello!", "", "Hello.")]))
    expect_answers(page, "Hello.")
    page.context.set_offline(True)
    say(page, SATURN)
    expect(page.get_by_text("This will be sent as soon as")).to_be_visible()
    toy.send(FRANCE, conversation, conversation)
    toy.last_turn(conversation)
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_contain_text("read what is new, and send your message again")
    expect(page.locator(".question")).to_have_text(["Hello!", FRANCE])
    button(page, "Send").click()
    expect(page.locator(".question")).to_have_text(["Hello!", FRANCE, SATURN])


def test_the_draft_and_system_prompt_of_a_conversation_that_is_deleted_elsewhere_become_a_new_one(toy, visit):
    page = visit(toy, conversation := toy.plant([(SATURN, "", MOONS)]))
    box(page).fill("not yet sent")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    button(page, "Done").click()
    page.get_by_role("link", name="New conversation").click()
    box(page).fill("another thought")
    toy.call("DELETE", f"conversations/{conversation}")
    expect(page.get_by_role("alert")).to_contain_text("now a draft in the list")
    page.get_by_role("link", name="not yet sent").click()
    expect(box(page)).to_have_value("not yet sent")
    expect(page.get_by_role("link", name="another thought")).to_be_visible()
    button(page, "Settings (changed)").click()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")


def test_each_tab_has_its_own_new_conversation_and_a_closed_tabs_draft_is_listed(toy, visit):
    page = visit(toy)
    box(page).fill("first tab")
    tab = another_tab(page)
    expect(box(tab)).to_have_value("")
    box(tab).fill(FRANCE)
    page.reload()
    expect(box(page)).to_have_value("first tab")
    tab.close()
    page.get_by_role("link", name=FRANCE).click()
    box(page).press("Enter")
    expect_answers(page, PARIS)
    assert open_id(page) and page.get_by_role("link", name=FRANCE).count() == 1
    page.go_back()
    page.go_back()
    expect(box(page)).to_have_value("first tab")


def readable(page):
    return page.content() + page.evaluate(
        "String([...document.querySelectorAll('input, textarea')].map((e) => e.value))"
    )


def test_a_401_hides_everything_until_the_key_is_given_and_forgetting_the_key_clears_every_tab(toy, visit):
    page = visit(toy, toy.plant([("secret question", "", "secret answer")]))
    box(page).fill("secret draft")
    page.get_by_role("searchbox").fill("secret")
    expect(page.locator("#results a").first).to_be_visible()
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("secret prompt")
    tab = another_tab(page)
    page.evaluate("localStorage.setItem('deltafin.2.key', JSON.stringify('outdated'))")
    for each in (page, tab):
        expect(each.get_by_text("did not accept that key")).to_be_visible()
        assert "secret" not in readable(each)
    tab.get_by_label("API key", exact=True).fill(toy.key)
    button(tab, "Unlock").click()
    expect(box(page)).to_have_value("secret draft")

    button(page, "Forget the key on this device").click()
    button(page, "Forget everything").click()
    for each in (page, tab):
        expect(each.get_by_role("heading", name="This server needs its API key")).to_be_visible()
        assert "secret" not in readable(each)
    assert page.evaluate("localStorage.length") == 0


def test_what_the_first_version_stored_in_the_browser_opens_whole(toy, visit):
    page = visit(toy, unlock=False)
    text, picture = 'He wrote {"pictures": 1}', {"id": toy.upload(plain("red")), "name": "red.png"}
    stored = {"key": toy.key, "effort": "high", "draft.new": {"text": text, "pictures": [picture], "choices": {}}}
    items = {f"deltafin.1.{name}": json.dumps(value, separators=(",", ":")) for name, value in stored.items()}
    page.evaluate("(items) => Object.entries(items).forEach((item) => localStorage.setItem(...item))", items)
    page.reload()
    page.get_by_role("link", name="He wrote").click()
    expect(box(page)).to_have_value(text)
    expect(page.get_by_role("img", name="red.png")).to_be_visible()
    expect(page.get_by_label("Effort")).to_have_value("high")


def test_settings_that_have_not_arrived_cannot_be_replaced(toy, visit):
    toy.last_turn(toy.send(FRANCE, system="Be exact.", effort="none"))
    page = visit(toy)
    expect(page.locator("#conversations a")).to_have_count(1)
    page.route("**/sync", lambda route: route.abort())
    page.locator("#conversations a").click()
    expect(page.locator("#effort")).to_be_disabled()
    page.locator("#open-settings").dispatch_event("click")
    expect(page.locator("#system")).to_be_hidden()
    page.unroute("**/sync")
    page.locator("#open-settings").click()
    expect(page.locator("#system")).to_have_value("Be exact.")
