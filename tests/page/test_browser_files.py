"""Pictures and documents in the page, in Chromium."""

import re

import pytest
from PIL import ImageColor

from browsing import IN_CHROMIUM, PHONE, box, button, choose, expect, expect_answers, open_id, say, tab_to
from chatting import COLOUR, FRANCE, plain
from documentkit import DRAWING, pdf, words

pytestmark = IN_CHROMIUM


def expect_pictures(place, **colours):
    """That these pictures are there, in this order, and are painted in these colours."""
    expect(place.locator("canvas[data-state=shown]")).to_have_count(len(colours))
    read = "(canvas) => [canvas.ariaLabel, [...canvas.getContext('2d').getImageData(2, 2, 1, 1).data.slice(0, 3)]]"
    found = [canvas.evaluate(read) for canvas in place.locator("canvas").all()]
    assert found == [[name, pytest.approx(ImageColor.getrgb(colour), abs=6)] for name, colour in colours.items()]


def test_the_toy_offers_a_picture_to_try(toy, visit):
    page = visit(toy)
    button(page, f"A plain picture: {COLOUR}").click()
    expect_answers(page, "It is orange.")
    expect_pictures(page.locator(".turn"), **{"sample.png": "#f08a1c"})


def test_a_chosen_picture_survives_a_reload_and_shows_with_its_progress_on_every_device(toy, visit):
    page = visit(toy)
    choose(page, photo=plain("#1030d0", "HEIF"), other=plain("red"))
    expect_pictures(page.locator("#tray"), photo="#1030d0", other="red")
    tab_to(page, "Remove other", "Shift+Tab")
    page.keyboard.press("Enter")
    expect(button(page, "Remove photo")).to_be_focused()
    box(page).fill(COLOUR)
    page.reload()
    expect_pictures(page.locator("#tray"), photo="#1030d0")
    expect(page.locator("#estimate")).to_have_text(re.compile(r"\d+ for the picture.* photo will be shrunk to 16×12"))
    toy.hold_the_tower()
    button(page, "Send").click()
    expect(page.get_by_role("progressbar", name="Looking at the picture")).to_be_visible()
    phone = visit(toy, open_id(page), "studio.test", **PHONE)
    toy.release()
    for device in (page, phone):
        expect_answers(device, "It is blue.")
        expect_pictures(device.locator(".turn"), photo="#1030d0")
        expect(device.get_by_text("Shrunk from 640×480 to 16×12")).to_be_visible()
    expect(page.locator("#tray")).to_be_hidden()
    choose(phone, **{f"p{n}": plain("red", size=(900, 40 * n)) for n in range(1, 7)})
    expect(phone.locator("#tray li")).to_have_count(6)
    assert phone.evaluate("[document.body, scroller, composer].map(element => element.scrollWidth)") == [320] * 3


def test_a_pasted_or_dropped_picture_stays_through_editing_and_regenerating(toy, visit, tmp_path):
    page = visit(toy, permissions=["clipboard-read", "clipboard-write"])
    copy = (
        "(data) => navigator.clipboard.write([new ClipboardItem({'image/png': new Blob([new Uint8Array(data)], %s)})])"
    )
    page.evaluate(copy % "{type: 'image/png'}", list(plain("green")))
    box(page).press("ControlOrMeta+V")
    box(page).press("Enter")  # at once, and with no text
    expect_answers(page, "It is green.")

    (tmp_path / "dropped").write_bytes(plain("yellow", "JPEG"))
    pointer = page.context.new_cdp_session(page)
    drag = {"x": 500, "y": 300, "data": {"items": [], "files": [str(tmp_path / "dropped")], "dragOperationsMask": 1}}
    for step in ("dragEnter", "dragOver", "drop"):
        pointer.send("Input.dispatchDragEvent", drag | {"type": step})
        expect(page.get_by_text("Drop pictures")).to_be_visible(visible=step != "drop")
    expect_pictures(page.locator("#tray"), dropped="yellow")

    button(page, "Edit").click()
    expect_pictures(page.locator("#tray"), **{"image.png": "green"})
    say(page, COLOUR)
    expect(page.get_by_text("2 of 2")).to_be_visible()
    button(page, "Regenerate").click()
    expect(page.get_by_text("3 of 3")).to_be_visible()
    expect_answers(page, "It is green.")
    expect_pictures(page.locator(".turn"), **{"image.png": "green"})
    expect_pictures(page.locator("#tray"), dropped="yellow")


def test_a_refused_file_loses_neither_the_text_nor_the_other_files(toy, visit):
    page = visit(toy)
    box(page).fill(COLOUR)
    files = {"archive": b"PK\3\4" + bytes(99), "good": plain("red"), "cut": plain("red")[:90], "cat.jpg": b"<html>"}
    choose(page, **files, none=b"")
    expect(page.get_by_role("alert")).to_have_text(
        re.compile("archive .* cut is damaged; .* a web page.* none is empty")
    )
    expect_pictures(page.locator("#tray"), good="red")
    expect(box(page)).to_have_value(COLOUR)


def test_a_message_waits_for_a_picture_that_the_server_could_not_take_yet(toy, visit):
    page = visit(toy)
    page.route("**/files", lambda route: route.abort())
    choose(page, late=plain("purple"))
    say(page, COLOUR)
    expect(page.get_by_text("This will be sent as soon as")).to_be_visible()
    expect(page.get_by_text("Adding…")).to_be_visible()
    page.unroute("**/files")
    expect_answers(page, "It is purple.")


def test_a_message_that_waited_for_its_picture_cannot_be_sent_again_while_it_is_on_its_way(toy, visit):
    page, held = visit(toy), []
    page.route("**/files", lambda route: route.abort())
    page.route("**/turns", lambda route: held.append(route))
    choose(page, late=plain("purple"))
    say(page, COLOUR)
    expect(page.get_by_text("This will be sent as soon as")).to_be_visible()
    with page.expect_request("**/turns"):
        page.unroute("**/files")
    expect(page.get_by_text("This will be sent as soon as")).to_be_hidden()
    box(page).press("x")
    box(page).press("Enter")
    held[0].continue_()
    expect_answers(page, "It is purple.")
    assert len(held) == 1


def test_only_the_pictures_in_view_of_two_hundred_are_fetched(toy, visit):
    page = visit(toy, toy.plant([(f"Message {n}", "", f"Answer {n}") for n in range(200)], plain("red")))
    expect(page.locator(".turn")).to_have_count(200)
    expect_pictures(page.locator(".turn").last, **{"planted.png": "red"})
    expect(page.get_by_text("Answer 199")).to_be_in_viewport()
    assert page.locator("canvas[data-state]").count() < 10
    page.locator(".turn").first.scroll_into_view_if_needed()
    expect_pictures(page.locator(".turn").first, **{"planted.png": "red"})


def test_a_chosen_pasted_or_dropped_document_shows_its_cost_and_stays_with_its_message(toy, visit, tmp_path):
    page = visit(toy)
    choose(page, **{"paper.pdf": pdf(words("Titan is large."), DRAWING)})
    page.evaluate("""() => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File(["土星には環がある。"], "<b>メモ.txt"));
        message.dispatchEvent(Object.assign(new Event("paste", {bubbles: true}), {clipboardData}));
    }""")
    (tmp_path / "main.py").write_text("print(1)\n")
    drag = {"x": 500, "y": 300, "data": {"items": [], "files": [str(tmp_path / "main.py")], "dragOperationsMask": 1}}
    pointer = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        pointer.send("Input.dispatchDragEvent", drag | {"type": step})
    cards = [
        re.compile(rf"{start}\d+ tokens")
        for start in (r"paper.pdf2 pages \(1 as a picture\) · ", "<b>メモ.txt", "main.py")
    ]
    expect(page.locator("#tray .document")).to_have_text(cards)
    box(page).fill(FRANCE)
    page.reload()
    expect(page.locator("#estimate")).to_have_text(
        re.compile(r"tokens to read \(\d+ for the files\)(: about|. The wait)")
    )
    toy.hold_after(0)
    button(page, "Send").click()
    expect(page.locator("#tray")).to_be_hidden()
    button(page, "Stop").click()
    expect(visit(toy, open_id(page), **PHONE).locator(".turn .document")).to_have_text(cards)
    button(page, "Edit").click()
    expect(page.locator("#tray .document")).to_have_text(cards)
