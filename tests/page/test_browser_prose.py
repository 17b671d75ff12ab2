"""Rendered answers as Chromium lays them out. It has only MathML Core, and ignores what it does not know."""

import pytest

from browsing import IN_CHROMIUM, PHONE, expect
from chatting import ANSWERS
from deltafin.server.page.markdown import render

pytestmark = IN_CHROMIUM


def show(toy, visit, answer, **options):
    page = visit(toy, toy.plant([("Why?", "", answer)]), **options)
    expect(prose := page.locator(".prose")).not_to_be_empty()
    return prose


def boxes(elements):
    return elements.evaluate_all("all => all.map((each) => each.getBoundingClientRect().toJSON())")


def test_bold_blackboard_alignment_and_boxes_show(toy, visit):
    prose = show(
        toy, visit, r"\begin{align} \mathbf{A} + 1234 &= \mathbb{R} \\ x &= \boxed{\text{yes}} \\ \cancel{y}\end{align}"
    )
    expect(prose).to_contain_text("𝐀+1234=ℝ")
    upper, lower = boxes(prose.locator("mo", has_text="="))
    (x,), (number,) = boxes(prose.locator("mi", has_text="x")), boxes(prose.locator("mn", has_text="1234"))
    assert abs(upper["left"] - lower["left"]) < 1 and abs(x["right"] - number["right"]) < 2
    assert upper["bottom"] < lower["top"]
    expect(prose.locator("[notation=box]")).to_have_css("border-top-style", "solid")
    assert "gradient" in prose.locator("menclose").last.evaluate("(it) => getComputedStyle(it).backgroundImage")


def test_on_a_phone_what_is_wide_scrolls_and_nothing_is_cut_off(toy, visit):
    prose = show(toy, visit, "\n".join(ANSWERS.values()), **PHONE)
    assert prose.evaluate("(it) => it.scrollWidth <= it.clientWidth")
    scrolling = prose.locator(".math, .table").evaluate_all(
        "all => all.filter((it) => it.scrollWidth > it.clientWidth).map((it) => it.className)"
    )
    assert {"math inline", "math display", "table"} == set(scrolling)
    for frame, formula in zip(boxes(prose.locator(".math")), boxes(prose.locator("math")), strict=True):
        assert formula["left"] >= frame["left"] and formula["bottom"] <= frame["bottom"]
    (cell,) = boxes(prose.get_by_role("cell", name="液体メタン"))
    assert cell["width"] > cell["height"]
    (year,), (deep,) = (boxes(prose.get_by_text(text)) for text in ("アポロ11号", "ten levels down"))
    assert year["left"] - boxes(prose)[0]["left"] > 40 and deep["width"] > 120


@pytest.mark.parametrize("indent", ["", "   "])
def test_a_growing_code_block_keeps_its_scroll_position_and_selection(toy, visit, indent):
    code = f'```python\ndef f():\n    """Select me, {"and scroll " * 30}\n    on."""\n    return 1\n```\n\nDone.'
    answer = ("1. Run:\n" if indent else "") + indent + code.replace("\n", f"\n{indent}")
    start = answer.index("on.")
    prose = show(toy, visit, answer[:start])
    block = prose.locator("pre")
    block.focus()
    block.evaluate("""(it) => {
        const text = document.evaluate(".//text()[contains(., 'Select')]", it).iterateNext();
        getSelection().setBaseAndExtent(text, text.data.indexOf("Select"), text, text.data.indexOf(","));
        it.scrollLeft = 200;
    }""")
    for length in range(start, answer.index("\n", answer.index("return")) + 5):
        prose.evaluate(
            "async (it, html) => (await import('/page/static/prose.js')).showProse(it, html)",
            render(answer[:length]).html,
        )
        state = block.evaluate("(it) => [it.scrollLeft, String(getSelection()), document.activeElement === it]")
        assert state == [200, "Select me", True], answer[start:length]
    expect(block).to_contain_text("return 1")
