"""Getting about the page in Chromium: the keyboard, search, versions, and a phone either way up."""

import pytest

from browsing import (
    IN_CHROMIUM,
    PHONE,
    PHONE_ON_ITS_SIDE,
    box,
    button,
    choose,
    expect,
    expect_answers,
    open_id,
    tab_to,
)
from chatting import FRANCE, MOONS, PARIS, SATURN, plain

pytestmark = IN_CHROMIUM


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def exchanges(count):
    return [(f"Message {n}", "", f"Answer {n}\n\n```\ncode\n```") for n in range(count)]


def test_the_keyboard_alone_edits_regenerates_and_turns_to_a_version(toy, visit):
    page = visit(toy)
    expect(box(page)).to_be_focused()
    page.keyboard.type(SATURN)
    page.keyboard.press("Enter")
    expect_answers(page, MOONS)
    page.keyboard.type("half a")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("thought")
    tab_to(page, "Edit", "Shift+Tab")
    page.keyboard.press("Enter")
    expect(box(page)).to_have_value(SATURN)
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.type(FRANCE)
    page.keyboard.press("Enter")
    expect_answers(page, PARIS)
    expect(box(page)).to_have_value("half a\nthought")
    tab_to(page, "Regenerate", "Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_text("3 of 3")).to_be_visible()
    tab_to(page, "Earlier version", "Shift+Tab")
    for version in ("2 of 3", "1 of 3"):
        page.keyboard.press("Enter")
        expect(page.get_by_text(version)).to_be_visible()
    expect_answers(page, MOONS)

    nodes = page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]
    controls = [node for node in nodes if node["role"]["value"] in ("button", "link", "textbox", "combobox")]
    assert len(controls) > 10 and all(node["name"]["value"].strip() for node in controls)


def test_a_few_presses_reach_any_conversation(toy, visit):
    for number in range(102):
        toy.plant([(f"Topic {number}", "", f"Answer {number}")])
    page = visit(toy)
    expect(page.locator("#conversations a")).to_have_count(100)
    press(page, "ControlOrMeta+k", "ArrowDown", "Enter")
    expect_answers(page, "Answer 101")
    press(page, "ArrowDown", "Enter")
    expect_answers(page, "Answer 100")
    press(page, "Tab")
    expect(button(page, "Forget the key on this device")).to_be_focused()
    press(page, "Shift+Tab", "End", "Enter")
    expect(page.locator("#conversations a")).to_have_count(102)
    press(page, "End", "Enter")
    expect_answers(page, "Answer 0")
    page.keyboard.type("Why?")
    expect(box(page)).to_have_value("Why?")
    press(page, "ControlOrMeta+Shift+O")
    expect(page.get_by_role("heading", name="New conversation")).to_be_visible()
    expect(box(page)).to_be_focused()


def test_the_arrows_move_between_turns_and_tab_passes_through_only_one(toy, visit):
    page = visit(toy, toy.plant(exchanges(30)))
    turns = page.locator(".turn")
    expect(turns).to_have_count(30)
    press(page, "ArrowUp", "ArrowUp")
    expect(turns.nth(28)).to_be_focused()
    press(page, "Home", "ArrowDown")
    expect(turns.nth(1)).to_be_focused()
    expect(turns.nth(1)).to_be_in_viewport()
    tab_to(page, "Regenerate")
    press(page, "Tab")
    expect(box(page)).to_be_focused()
    press(page, "ArrowUp", "Shift+Tab", "Shift+Tab", "Enter", "ArrowDown", "Enter")
    expect(page.get_by_label("Title")).to_be_focused()
    page.keyboard.type("A long title")
    press(page, "Escape", "Enter", "ArrowDown", "Enter")
    expect(page.get_by_label("Title")).to_have_value("A long title")
    press(page, "Escape", "Escape")
    expect(box(page)).to_be_focused()


def test_the_view_stays_when_another_version_is_shown_far_from_the_end(toy, visit):
    conversation = toy.plant(exchanges(200))
    order = toy.thread(conversation)["order"]
    toy.plant([("Message 39", "", "Another answer")], after=order[38])
    toy.do(f"turns/{order[39]}/show")
    page = visit(toy, conversation)
    expect(page.locator(".turn")).to_have_count(200)
    button(page, "Later version").evaluate("(arrow) => arrow.scrollIntoView({block: 'center'})")
    place = button(page, "Later version").bounding_box()["y"]
    for arrow, turns in [("Later version", 40), ("Earlier version", 200)] * 2:
        button(page, arrow).click()
        expect(page.locator(".turn")).to_have_count(turns)
        expect(button(page, arrow)).to_be_focused()
        assert button(page, arrow).bounding_box()["y"] == pytest.approx(place, abs=3)


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_search_opens_the_words_that_matched_on_whatever_branch(toy, visit, device):
    turns = exchanges(60)
    turns[9] = ("Message 9", "", "A line.\n\n" * 60 + "<i>土星の環</i>は氷です。" + "\n\nA line." * 60)
    conversation = toy.plant(turns)
    toy.plant([("Another start", "", "Hello.")], after=conversation)
    other = toy.plant([(SATURN, "", MOONS)])
    page = visit(toy, other, **device)
    press(page, "ControlOrMeta+k")
    page.get_by_role("searchbox").fill("Neptune")
    expect(page.get_by_text("Nothing was found.")).to_be_visible()
    page.get_by_role("searchbox").fill("の環")
    expect(page.locator("#results .snippet")).to_contain_text("<i>土星の環</i>")
    press(page, "Enter")
    expect(page.locator(".turn")).to_have_count(60)
    expect(page.locator(".prose").get_by_text("土星の環")).to_be_in_viewport()
    assert open_id(page) == conversation and page.evaluate("String(getSelection())") == "の環"
    press(page, "ControlOrMeta+k")
    toy.call("DELETE", f"conversations/{conversation}")
    expect(page.locator("#results a")).to_have_count(0)
    press(page, "ControlOrMeta+k", "Escape")
    expect(page.get_by_role("link", name=SATURN)).to_be_visible()


def test_a_phone_on_its_side_gives_most_of_its_height_to_the_messages(toy, visit):
    conversation = [toy.plant(exchanges(3)) for _ in range(4)][0]
    page = visit(toy, conversation, **PHONE_ON_ITS_SIDE)
    expect(page.locator(".turn")).to_have_count(3)
    assert page.evaluate("scroller.clientHeight") >= 200
    box(page).fill("a line\n" * 20)
    choose(page, photo=plain("red"))
    expect(page.locator("#estimate")).to_contain_text("tokens")
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scroller.clientHeight") >= 80
    button(page, "Conversations").tap()
    page.locator("#conversations a").nth(2).tap()
    expect(box(page)).to_have_value("")
    page.set_viewport_size({"width": 320, "height": 740})
    assert page.evaluate("[document.body, scroller, composer].map(element => element.scrollWidth)") == [320] * 3


def test_search_survives_a_tablets_keyboard_and_drops_an_old_conversation_that_is_deleted(toy, visit):
    old = toy.plant([("Wombat", "", "A **stout** marsupial.")])
    for number in range(101):
        toy.plant([(f"Topic {number}", "", "")])
    page = visit(toy, viewport={"width": 1280, "height": 700})
    page.get_by_role("searchbox").focus()
    page.set_viewport_size({"width": 1280, "height": 350})
    expect(page.locator("#scrim")).to_be_visible()
    page.keyboard.type('"stout marsupial"')
    press(page, "Enter")
    page.wait_for_function("() => String(getSelection()).startsWith('stout')")
    press(page, "ControlOrMeta+Shift+O", "ControlOrMeta+k")
    expect(page.locator("#conversations a")).to_have_count(100)
    expect(page.locator("#results a")).to_have_count(1)
    toy.call("DELETE", f"conversations/{old}")
    expect(page.locator("#results a")).to_have_count(0)
