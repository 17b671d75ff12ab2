"""Answers as HTML, read back by a parser that follows the browsers' rules."""

import html
import re
import unicodedata
from urllib.parse import unquote

import html5lib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chatting import ANSWERS
from deltafin.server.page import formulas, markdown
from deltafin.server.page.markdown import MOST_HIGHLIGHTED, MOST_NESTING

PLAIN_TAGS = "p br hr em strong s b i u code blockquote ol h3 h4 h5 h6 table thead tbody tr".split()  # noqa: SIM905
ALLOWED = dict.fromkeys(PLAIN_TAGS, ()) | dict.fromkeys(("ul", "td", "th"), ("class",))
ALLOWED |= {"a": ("href", "target", "rel", "title"), "div": ("class", "tabindex"), "pre": ("tabindex",)}
ALLOWED |= {"ol": ("start",), "li": ("value", "data-style"), "span": ("class", "data-style")}
MATHML = "{http://www.w3.org/1998/Math/MathML}"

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
    " @ ",
    r"$\href{@}{x}$ \(\url{@}\) $\includegraphics{@}$ $\eqref{@}$",
    r"$$\text{</mtext></math><img src='@' onerror='x'/>}$$",
    r'$\operatorname{<img/>}$ $\operatorname{</mo><mo href="@">}$ $\operatorname{<style>x</style>}$',
    r"$\color{@}x$ $\style{background:url(@)}{x}$ $\class{@}{x}$ $\hspace{1em;background:url(@)}$",
    r"\begin{align}x\label{@}\tag{@}\end{align}",
]
LATEX = (  # noqa: SIM905
    r"$ $$ \( \) \[ \] { } ^ _ & \\ % < > \text{ \operatorname{ \frac \sqrt[ ] \left( \right) \mathbf{ \boxed{ \tag{"
    r" \phantom{ \color{red} \displaystyle \over \label{ \begin{cases} \end{cases} \begin{align} \end{align}"
).split()
MARKS = st.sampled_from(
    ["\n", "\n\n", "    ", "> ", "- ", "7. ", "# ", "`", "```", "*", "~~", "[", "](", ")", "<!--", "\\"]
)
PIECES = st.builds(str.replace, st.sampled_from(SHAPES), st.just("@"), st.sampled_from(ADDRESSES)) | MARKS | st.text()


def render(text):
    return markdown.render(text).html


def parsed(text):
    return html5lib.parseFragment(render(text), namespaceHTMLElements=False)


def assert_inert(text):
    for element in list(parsed(text).iter())[1:]:
        if element.tag.startswith(f"{MATHML}m") and not re.search("glyph|action", element.tag):
            assert not re.search(r"href|src|\bon|(?<!-)\bstyle|\bid\b", " ".join(element.attrib)), text
        else:
            assert set(element.attrib) <= set(ALLOWED[element.tag]), (element.tag, element.attrib)
        assert not re.search(r"url|image|position|[\\/]", element.get("data-style", "")), text
        if element.tag == "a" and "href" in element.attrib:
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


def shown(text):
    """What can be read, with bold and blackboard letters as plain ones."""
    letters = unicodedata.normalize("NFKC", html.unescape(re.sub("<[^>]*>", "", render(text))))
    return re.sub("[\ufe00-\ufe0f]", "", letters).strip()


def typeset(text):
    return len(re.findall("<math", render(text)))


def assert_no_word_is_lost(text):
    """An address and its title may be in a link, and a number beside its item. Commands' names are no words."""
    readable = " ".join([shown(text), *map(unquote, re.findall(r' (?:href|title|value)="([^"]*)', render(text)))])
    words = re.sub(r"\\(?:begin|end|color|textcolor)\{[\w*]+\}(?:\{[lcr|]+\})?|\[\dpt\]|\\[A-Za-z]+", " ", text)
    lost = [word for word in re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", words)) if word not in readable]
    assert lost == [], text


@st.composite
def answers(draw):
    """Marks of every kind, with a different word or number in place of each @."""
    shapes = ["@", " @ ", "\n@. ", "\n[@]: https://@.example '@'\n", "[@](https://@.example '@')", "![@](mailto:@)"]
    shapes += ["\n\n| @ |\n|---|\n| ", " | ", "\n```@ @\n", "\n===\n", "&@;", "&#@;", "\n" + "- " * 40, "[@][@]", "<@>"]
    shapes += ["$@^{@}$", r"\(\text{@}", r"$$\frac{@}{@}", "\n$$\n", "**", "\0", "\r"]
    text = "".join(draw(st.lists(st.sampled_from(shapes) | MARKS | st.sampled_from(LATEX), min_size=4, max_size=16)))
    words = iter(draw(st.permutations([*map(str, range(101, 131)), *(f"zq{n}z" for n in range(30)), "土星", "重要"])))
    return re.sub("@", lambda _: next(words), text)


@settings(max_examples=200)
@given(answers(), st.integers(0, 200))
def test_no_word_or_number_is_lost_however_the_answer_is_cut(text, length):
    assert_no_word_is_lost(text)
    assert_no_word_is_lost(text[:length])


@pytest.mark.parametrize("step", [61, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_in_a_models_style_is_typeset_and_no_start_of_it_loses_a_word(name, step):
    text = ANSWERS[name]
    assert typeset(text) and re.findall('class="latex.*', render(text)) == []
    assert_inert(text)
    for length in range(len(text), 0, -step):
        assert_no_word_is_lost(text[:length])


@given(st.lists(st.sampled_from([*LATEX[6:], *ADDRESSES, "x", "<img/>", '"', "}"]) | st.text(max_size=3), max_size=8))
def test_nothing_in_a_formula_is_run_or_fetched(pieces):
    for shape in (r"\(@\)", r"$$\text{@}$$", r"$$\operatorname{@}$$"):
        assert_inert(shape.replace("@", "".join(pieces)))


@pytest.mark.parametrize(
    "markup",
    [
        '<mi href="https://other.example">x</mi>',
        '<mi onclick="f">x</mi>',
        "<mtext><a>x</a></mtext>",
        '<mi style="background:url(//other.example)">x</mi>',
        '<mi style="border:url(//other.example)">x</mi>',
        "<mi width='\"'>x</mi>",
        "<mi>y</mi>",
        "<mi>x",
    ],
)
def test_the_librarys_output_is_not_trusted(monkeypatch, markup):
    class Library(dict):
        def convert_with_local_state(self, latex, displaystyle):
            return f"<math>{output}</math>"

    monkeypatch.setattr(formulas, "LatexToMathML", Library)
    for output in ("<mi>x</mi>", markup):
        assert bool(formulas.convert("x", False)) == (output != markup)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$$\nx^2\n- 3x\n+ 2\n=\n0\n$$", "x2−3x+2=0"),
        ("> \\[\n> a\n> - b\n> > c\n> \\]", "a−b>c"),
        ("1. So\n   $$\n   a\n\n   - b\n   $$", "Soa−b"),
        ("$x^*$ and $y^*$", "x∗andy∗"),
        ("| p | q |\n|---|---|\n| $P(A|B)$ | 7 |", "pqP(A|B)7"),
        ("\\begin{align}\na &= 1 \\\\[4pt]\n- b &= 2 \\tag{7} \\\\\n\\end{align}", "a=1−b=2(7)"),
        (r"$ x + y $, the $n$th, H$_2$O, Cl$^-$ and 5 $\mu$m", "x+y,thenth,H2O,Cl−and5μm"),
        (r"It is $5 for $x$, 価格は$5で、変数$y$は", "Itis$5forx,価格は$5で、変数yは"),
        (r"$\Large \gcd(a, \pmb{b}) \mbox{ or } \widetilde{c}$", "gcd\u2061(a,b)orc~"),
        (r"\begin{eqnarray*} a &=& b \end{eqnarray*}", "a=b"),
        (r"$$\text{if $x>0$ then}$$", "ifx>0then"),
        (r"$x \in \{1, 2\} $ and $ a_{i} + b_{j}$", "x∈{1,2}andai+bj"),
        (r"$x = 1,$ so $]0, \pi[$", "x=1,so]0,π["),
    ],
)
def test_formulas_are_typeset_with_every_sign(text, expected):
    assert "".join(shown(text).split()) == expected


def test_rows_with_no_environment_stay_rows():
    assert render(r"$$a = 1 \\ b = 2$$").count("<mtr") == 2


@pytest.mark.parametrize(
    "text",
    [
        r"$\nosuch{a*b*c}$",
        r"$50% + 1$",
        r"$x + \phantom{7}$",
        r"$x \hspace{-3em} y$",
        r"$$\boxed{a \\ b}$$",
        r"$$x = 1 where this holds$$",
        r"$\def\a#1{\a{#1#1}}\a x$",
        "\\begin{itemize}\n\\item *a*\n\\end{itemize}",
        "$$\nx^2\n- 3x\n\n+ 2",
        "So \\[ a\n- b",
        "So $x^* + y^*",
        "\\begin{cases} a \\\\\n- b",
    ],
)
def test_a_formula_that_would_change_or_is_unfinished_shows_as_its_source(text):
    assert shown(text) == text and 'class="latex' in render(text)


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5, or $10 with tax; $5-$10; US$5/US$6; 5$ or 6$; $5 to 10$.",
        "5 $ + 6 $ = 11 $",
        "$ 5 + $ 10",
        "From $5-$",
        "Price ($) and tax ($), from $$ to $$$, or $$ | $$ .",
        'Use $HOME/$USER, ${A}${B}, $(a)$(b), "$1" "$@", $?,$!, $A$1 and $_GET[$_x].',
        "価格は$5、送料は3$です。",
        "2*3*4, x**2 + y**2, (a+b)*c*(d), x^* or y^*, (*) and (*), *.py,*.js, 縦*横*高さ, __init__",
        "x\n=\ny",
        ">= 5",
        "Cost ($) = Price ($) × n, or $/kg + $/h",
        r"C:\Users\me\.ssh, \\server\share, \d+\.\d+ and make \\" + "\ncc \\\n-o",
        r"Set $HOME\bin $PATH",
        "calls[0]() and &amp; and &#60;",
        "In 2020[3].\n[3]: https://other.example/a_b_c*d*e",
    ],
)
def test_prices_variables_and_plain_signs_stay_as_they_are(text):
    assert shown(text) == text and "<span" not in render(text)


@pytest.mark.parametrize("item", ["- >= 90: A", "1. >80 ms is slow", "> - > 80 ms", "- - >$5"])
def test_a_threshold_after_a_list_marker_keeps_its_sign(item):
    assert shown(item) == item[item.rindex(">") :]


def test_a_backslash_goes_only_before_a_mark_that_would_act():
    assert shown(r"\*a\* \_b\_ \$5 \`c\`" + "\n1969\\. d\n\\- e") == "*a* _b_ $5 `c`\n1969. d\n- e"


def test_units_in_a_header_leave_the_table_whole():
    page = parsed("| Revenue ($) | +/- ($) |\n|---|---|\n| 1 | 2 |")
    assert [cell.text for cell in page.iter("th")] == ["Revenue ($)", "+/- ($)"]


def test_code_is_never_a_formula():
    page = parsed("`$a$` and ``\\(`\\)``\n\n- ```sh\n  echo $$\n  ```\n\n$$b$$\n\n    $c$ https://other.example")
    codes = ["".join(code.itertext()).strip() for code in page.iter("code")]
    assert codes == ["$a$", "\\(`\\)", "echo $$", "$c$ https://other.example"]
    assert len(page.findall(f".//{MATHML}math")) == 1


@pytest.mark.parametrize(
    "latex",
    [
        "x+" * formulas.MOST_CHARACTERS + "x",
        r"\sqrt " * 1000 + "x",
        "{" * 7000,  # overflows the library's stack
        pytest.param("(" * 100 + "x", marks=pytest.mark.slow),  # would take it years
    ],
    ids=["long", "deep", "deeper", "endless"],
)
def test_a_hostile_formula_shows_as_its_source_and_spoils_no_other(latex):
    assert shown(rf"$a$ \({latex}\) $b + {len(latex)}$") == rf"a \({latex}\) b+{len(latex)}"


def test_an_answer_has_only_so_many_formulas_typeset():
    page = render(f"${'1' * 1000}$ " * (formulas.MOST_OF_AN_ANSWER // 1000 + 1) + "$y$")
    assert page.count("<math>") > 90 and page.endswith('<span class="latex inline">$y$</span></p>\n')


def test_bold_works_beside_japanese_punctuation():
    page = parsed("**重要：**これは**「土星」**です。*Titan* is **big**, and ***very*** _cold_.")
    assert [each.text for each in page.iter("strong")] == ["重要：", "「土星」", "big", "very"]
    assert ["".join(each.itertext()) for each in page.iter("em")] == ["Titan", "very", "cold"]


@pytest.mark.parametrize("depth", [10, MOST_NESTING])
def test_a_deep_list_hides_nothing(depth):
    text = "".join(f"{'  ' * level}- level{level}.\n" for level in range(depth)) + "\nThe end."
    assert_no_word_is_lost(text)
    assert render(text).count("<ul>") == min(depth, MOST_NESTING // 2)


def test_items_keep_their_numbers():
    assert [item.get("value") for item in parsed("1969. Apollo\n1977. Voyager\n3. c").iter("li")] == [
        "1969",
        "1977",
        "3",
    ]


def test_no_cell_of_a_table_is_dropped():
    page = parsed("> | a | b |\n> |---|---|\n> | `x|y` | 1 | 2 | 3 |\n> | p \\| q | r |")
    assert ["".join(cell.itertext()) for cell in page.iter("td")] == ["x|y", "1 | 2 | 3", "p | q", "r"]


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("(See @.)", "https://other.example/a_(b)?c=1&d=$e$"),
        ("詳しくは@を参照。", "https://other.example/"),
        ("**@**。", "https://other.example/wiki/土星"),
        ("[@](@)", "https://other.example/a"),
        ("[3]: @", "https://other.example/K%C3%B6ln"),
    ],
)
def test_a_bare_address_is_a_link(text, address):
    links = parsed(text.replace("@", address)).iter("a")
    assert [(link.text, link.get("href")) for link in links] == [(address, address)]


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
    block = parsed(f"```{language}\n{code}{'```' if finished else ''}").find(".//pre")
    assert "".join(block.itertext()) == code
