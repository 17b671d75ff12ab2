"""Answers as HTML, read back by a parser that follows the browsers' rules."""

import re

import html5lib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.server.page.markdown import MOST_HIGHLIGHTED, render

PLAIN_TAGS = "p br hr em strong s code blockquote ul li h3 h4 h5 h6 table thead tbody tr".split()  # noqa: SIM905
ALLOWED = dict.fromkeys(PLAIN_TAGS, ()) | dict.fromkeys(("span", "td", "th"), ("class",))
ALLOWED |= {"a": ("href", "target", "rel"), "ol": ("start",), "div": ("class", "tabindex"), "pre": ("tabindex",)}

ADDRESSES = [
    "javascript:alert(1)",
    " JaVaScRiPt:alert(1)",
    "java&#x09;script:alert(1)",
    "&#106;avascript:alert(1)",
    "data:image/png;base64,AAAA",
    "vbscript:x",
    "file:///notes.txt",
    "//other.example/a.png",
    "/page/sync",
    "#x",
    "",
    'https://other.example/"onmouseover="alert(1)',
    "https://other.example/a.png",
    "mailto:a@other.example",
]
SHAPES = [
    "[x](@)",
    "[x](<@>)",
    "![x](@)",
    '![<b>"x"](@ "t\\" onload=\\"x")',
    "[![x](@)](@)",
    "<@>",
    "[r]\n\n![r]\n\n[r]: @\n\n",
    '<a href="@">x</a>',
    "<img src=@ onerror=alert(1)>",
    "<script src='@'></script>",
    "<style>*{background:url(@)}</style>",
    "\n```@\n</code></pre><iframe src=@>\n```\n",
    '\n```"><svg/onload=x>\n@\n```\n',
    "\n```html\n<img src='@'>\n```\n",
    "\n\n| a | <img src=@> |\n|:-:|--:|\n| [x](@) | `<b>` |\n\n",
]
MARKS = st.sampled_from(
    ["\n", "\n\n", "    ", "> ", "- ", "7. ", "# ", "`", "```", "*", "~~", "[", "](", ")", "<!--", "\\"]
)
PIECES = st.builds(str.replace, st.sampled_from(SHAPES), st.just("@"), st.sampled_from(ADDRESSES)) | MARKS | st.text()


def parsed(text):
    return html5lib.parseFragment(render(text), namespaceHTMLElements=False)


def assert_inert(text):
    for element in list(parsed(text).iter())[1:]:
        assert set(element.attrib) <= set(ALLOWED[element.tag]), (element.tag, element.attrib)
        if element.tag == "a" and element.attrib:
            assert re.match(r"https?://|mailto:", element.get("href"), re.IGNORECASE), text
            assert element.get("rel") == "noopener noreferrer"


@pytest.mark.parametrize("shape", SHAPES)
def test_no_address_in_any_place_is_run_or_fetched(shape):
    for address in ADDRESSES:
        assert_inert(shape.replace("@", address))


@settings(max_examples=200)
@given(st.lists(PIECES, max_size=8).map("".join), st.integers(0, 400))
def test_no_text_is_run_or_fetched_however_it_is_cut(text, length):
    assert_inert(text)
    assert_inert(text[:length])


def test_raw_html_and_refused_links_stay_readable():
    text = "<b>bold</b> [x](javascript:alert(1))"
    assert "".join(parsed(text).itertext()).strip() == text


@pytest.mark.parametrize("formula", [r"\(a*b*c\)", r"$\{x\}_1 *y*z$", "\\[\na \\\\ b\n\\]", r"$$\,<b>$$"])
def test_latex_stays_as_it_was_written(formula):
    assert "".join(parsed(f"So {formula}.").itertext()) == f"So {formula}.\n"
    assert_inert(formula)


def test_prices_are_not_formulas():
    assert [bold.text for bold in parsed("From **$5** to **$6**, or $7 **and** $8.").iter("strong")] == [
        "$5",
        "$6",
        "and",
    ]


def test_a_picture_becomes_a_link():
    (link,) = parsed("![a moon](https://other.example/titan.png)").findall(".//a")
    assert (link.text, link.get("href")) == ("Picture: a moon", "https://other.example/titan.png")


def test_tables_keep_their_alignment_and_headings_stand_below_the_pages():
    page = parsed("# Moons\n\n| Name | km |\n|---|--:|\n| Titan | 5150 |")
    assert page.find("h3").text == "Moons"
    assert [(cell.text, cell.get("class")) for cell in page.iter("td")] == [("Titan", None), ("5150", "right")]


def test_code_is_highlighted_unless_its_language_is_unknown_or_it_is_huge():
    assert '<span class="t-k">def</span>' in render("```python\ndef f(): ...\n```")
    for block in ("```nosuch\ndef f(): ...\n```", "```python\n" + "def f(): ...\n" * (MOST_HIGHLIGHTED // 10)):
        assert parsed(block).find(".//pre/code/span") is None


@given(
    st.sampled_from(["python", "c", "make", "console", "html", "json", "diff", "raw", ""]),
    st.text(st.sampled_from("ab \t\n<&\"'#$>é\ufeff"), min_size=1),
    st.booleans(),
)
def test_code_is_shown_character_for_character(language, code, finished):
    code = f"{code}\n" if finished else f"{code}a"
    shown = parsed(f"```{language}\n{code}{'```' if finished else ''}").find(".//pre")
    assert "".join(shown.itertext()) == code
