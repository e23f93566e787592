"""How the page renders a model's text."""

import html

from playwright.async_api import expect

from tests.runtime.api.page.chat import LONG, ask, button, wait_for_end
from tests.runtime.api.scripted_fake import serve_script


def link(address, text):
    target = 'target="_blank" rel="noopener noreferrer"'
    return f'<a href="{address}" title="{address}" {target}>{text}</a>'


MARKUP = {
    "# Title\ntext": "<h2>Title</h2><p>text</p>",
    "**a *b* c** ~~d~~ _e_": "<p><strong>a <em>b</em> c</strong> <s>d</s> <em>e</em></p>",
    "***both***": "<p><em><strong>both</strong></em></p>",
    "(*a*), **b**/**c**:**d**.": (
        "<p>(<em>a</em>), <strong>b</strong>/<strong>c</strong>:<strong>d</strong>.</p>"
    ),
    "这是**重点**和*强调*内容": "<p>这是<strong>重点</strong>和<em>强调</em>内容</p>",
    r"**C:\dir\** or **\(a_1\)**": r"<p><strong>C:\dir\</strong> or <strong>\(a_1\)</strong></p>",
    "$5 or **$6** or *7*$": "<p>$5 or <strong>$6</strong> or <em>7</em>$</p>",
    r"`**a**` \*b\* c\_d\_e": "<p><code>**a**</code> *b* c_d_e</p>",
    "3. a\n   - b\n\n7. c": (
        '<ol><li value="3"><p>a</p><ul><li><p>b</p></li></ul></li><li value="7"><p>c</p></li></ol>'
    ),
    "> a\n\n---": "<blockquote><p>a</p></blockquote><hr>",
    "a|b\n-|-:\n|0|c\\|d|\n|1|`e || f`|": (
        '<table tabindex="0"><thead><tr><th>a</th><th class="right">b</th></tr></thead><tbody>'
        '<tr><td>0</td><td class="right">c|d</td></tr>'
        '<tr><td>1</td><td class="right"><code>e || f</code></td></tr></tbody></table>'
    ),
    "See http://a.invalid/b_c_%20d.": f"<p>See {link(*['http://a.invalid/b_c_%20d'] * 2)}.</p>",
    "[](http://a.invalid/b) c": f"<p>[]({link(*['http://a.invalid/b'] * 2)}) c</p>",
    "![](http://a.invalid/b)": f"<p>{link(*['http://a.invalid/b'] * 2)}</p>",
}
VERBATIM = [
    r"\( x \) and \[ a*b_1 + c*d_2 \], \{1\}, $a *b* c$ and $$x^*_1 \\ y^*_2$$",
    "\\[\na\n- b\n+ c\n\\]",
    "(a+b)*c*(d), 2*3*4, 2 * 3 * 4, x**2 + y**2, A^* and B^*, é*b*ç",
    "f(*args, **kwargs), *p = a*b, (*p)*(*q), src/**/a/**/*.py",
    ".*a.* and (*.c, b.*)",
    r"C:\Users\me\.ssh, \\host\share\$x, C:\*.txt, a\b\_c\*.d, .\_e and \d+\.\*",
    "snake_case_name, __init__.py, setup.py and a@b.org",
    "def f(x):\n    if x:\n\t\treturn 1 + \\\n  2",
    "  two spaces",
    "x\n=\ny",
    "[1]: source",
    "handlers[name](), a[b[0]]( ), ![c]() and [](int x) {}",
    "<b>a</b> &amp; &copy",
    "[a](javascript:b) [c](data:d) table[i](x) ![e](/status) <ftp://f.invalid>",
]
CODE = {
    "```py\n# a\n\n  *b*\n\tc\n```": "# a\n\n  *b*\n\tc",
    "1. Run:\n   ```\n   if a:\n       b\n   ```": "if a:\n    b",
    "Like so:\n\n    if a:\n        b": "if a:\n    b",
    "def f():\n    a = 1\n\n\n    return a": "def f():\n    a = 1\n\n\n    return a",
    "~~~\n    unclosed": "    unclosed",
}
RENDER = """async ([texts, selector, property]) => {
  const { markdown } = await import("./page/markdown.js");
  return texts.map((text) => {
    const holder = document.createElement("div");
    holder.className = "reply";
    holder.append(...markdown(text));
    document.body.append(holder);
    const shown = (selector ? holder.querySelector(selector) : holder)[property];
    holder.remove();
    return shown;
  });
}"""
WRONG_PREFIXES = """async (text) => {
  const { MarkdownView, markdown } = await import("./page/markdown.js");
  const view = new MarkdownView("");
  return Array.from(text, (_, end) => text.slice(0, end + 1)).filter((prefix) => {
    view.draw(prefix);
    const whole = view.node.cloneNode();
    whole.append(...markdown(prefix));
    return whole.innerHTML !== view.node.innerHTML;
  });
}"""
ELEMENTS_FOR_ONE_MORE_WORD = """async (text) => {
  const { MarkdownView } = await import("./page/markdown.js");
  const view = new MarkdownView("");
  view.draw(text);
  let count = 0;
  document.createElement = (tag) => (count++, Document.prototype.createElement.call(document, tag));
  view.draw(`${text} more`);
  delete document.createElement;
  return count;
}"""
RECORD_FEEDBACK = """(button) => {
  const record = () => (button.said ??= button.textContent);
  new MutationObserver(record).observe(button, { childList: true });
}"""


async def test_markup_is_rendered_and_all_else_is_shown_as_written(rig, page):
    await rig.serve({"a": "0-11"})
    await page.goto(rig.url)

    async def render(texts, selector, property_name):
        shown = await page.evaluate(RENDER, [list(texts), selector, property_name])
        return dict(zip(texts, shown, strict=True))

    assert await render(MARKUP, "", "innerHTML") == MARKUP
    paragraphs = {text: f"<p>{html.escape(text)}</p>" for text in VERBATIM}
    assert await render(VERBATIM, "", "innerHTML") == paragraphs
    assert list((await render(VERBATIM, "p", "innerText")).values()) == VERBATIM
    assert await render(CODE, "pre", "innerText") == CODE
    marks = (">", "- a\n ", "1. ", "*a ", "[", "`", "|\n-|", "\\(", "$a ", "\\_", "$$\n")
    assert all((await render([mark * 5000 for mark in marks], "", "innerHTML")).values())


async def test_a_streamed_text_looks_as_the_whole_would_and_only_its_end_is_rebuilt(rig, page):
    await rig.serve({"a": "0-11"})
    await page.goto(rig.url)
    for separator in ("\n\n", "\r\n"):
        text = separator.join([*MARKUP, *VERBATIM, *CODE])
        assert (await page.evaluate(WRONG_PREFIXES, text))[:1] == []
    assert await page.evaluate(ELEMENTS_FOR_ONE_MORE_WORD, "A paragraph.\n\n" * 1000 + "End") == 2


async def test_code_is_copied_as_written_with_or_without_the_clipboard_api(rig, page, monkeypatch):
    first, second = "if a < b:\n\tc\n\n    d", "  e"
    await serve_script(rig, monkeypatch, f"```py\n{first}\n```\n```\n{second}\n```")
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await page.goto(rig.url)
    await wait_for_end(await ask(page, "code"))
    await page.evaluate("window.clipboard = navigator.clipboard")
    for code, figure in zip((first, second), await page.locator("figure").all(), strict=True):
        await figure.get_by_role("button").evaluate(RECORD_FEEDBACK)
        await button(figure, "Copy").press("Enter")
        await expect(figure.get_by_role("button")).to_have_js_property("said", "Copied")
        assert await page.evaluate("clipboard.readText()") == code
        await page.evaluate("delete Navigator.prototype.clipboard")  # As over plain HTTP.


async def test_focus_and_a_selection_survive_in_code_that_is_streaming(rig, page, monkeypatch):
    await serve_script(rig, monkeypatch, f"```\n{LONG}", delay=0.02)
    await page.goto(rig.url)
    code = (await ask(page, "code")).locator("code")
    await expect(code).to_contain_text("0 1 2")
    await button(page, "Copy").focus()
    await code.evaluate("c => getSelection().setBaseAndExtent(c.firstChild, 0, c.firstChild, 3)")
    await expect(code).to_contain_text(LONG[: len(await code.inner_text()) + 10])
    await expect(button(page, "Copy")).to_be_focused()
    assert await page.evaluate("getSelection().toString()") == "0 1"
