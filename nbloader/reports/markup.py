"""Pieces of HTML for cards and reports.

Every function escapes the text that it is given, unless that is `Html` already. Styles are inline, since
front ends strip style sheets from saved output, and colours come from the page's own, so they suit any theme.
"""

import base64
import html
from collections.abc import Iterable, Sequence

from nbloader.formatting import printable

ACCENT = "#3f8ae0"
WARNING = "#d98a1f"
FAILURE = "#e0524d"
NEUTRAL = "rgba(128,128,128,.5)"
RULE = "1px solid rgba(128,128,128,.35)"
LISTED_ITEMS = 50


class Html(str):
    """Markup that is safe as it is."""


def join(*parts: object) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(printable(part)) for part in parts))


def tag(name: str, *parts: object, style: str = "") -> Html:
    attribute = f' style="{style}"' if style else ""
    return Html(f"<{name}{attribute}>{join(*parts)}</{name}>")


def block(*parts: object, style: str = "") -> Html:
    """The outermost element. Its classes keep MathJax from setting a name such as $x^2$ as a formula."""
    style = f"font-size:13px;line-height:1.5;overflow-wrap:anywhere;{style}"
    return Html(f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{join(*parts)}</div>')


def panel(*parts: object) -> Html:
    return block(*parts, style=f"border:{RULE};border-radius:6px;padding:10px 14px;max-width:920px")


def heading(title: object, *remarks: object) -> Html:
    style = "display:flex;flex-wrap:wrap;align-items:baseline;gap:0 12px;margin-bottom:6px"
    return tag("div", tag("b", title, style="font-size:14px"), *map(muted, remarks), style=style)


def muted(*parts: object) -> Html:
    return tag("span", *parts, style="opacity:.72")


def code(text: object) -> Html:
    return tag("span", text, style="font-family:var(--jp-code-font-family,monospace);font-size:12px")


def facts(rows: Iterable[tuple[object, object]]) -> Html:
    """Names on the left and their values on the right."""
    cells = [cell for name, value in rows for cell in (muted(name), tag("div", value))]
    return tag(
        "div", *cells, style="display:grid;grid-template-columns:max-content minmax(0,1fr);gap:3px 16px"
    )


def bar(share: float) -> Html:
    """Takes the free width of a flex row, and fills this share of it."""
    fill = f"height:7px;border-radius:2px;background:{ACCENT};width:{share:.1%}"
    return tag("div", tag("div", style=fill), style="flex:1")


def bars(rows: Sequence[tuple[object, float, object]], most: float = 0) -> Html:
    """A bar for each (name, amount, the amount as text), in as many columns as fit."""
    most = most or max((amount for _, amount, _ in rows), default=0) or 1
    clipped = "flex:0 0 46%;overflow:hidden;text-overflow:ellipsis;white-space:nowrap"
    lines = []
    for name, amount, text in rows:
        figure = tag("span", text, style="min-width:3em;text-align:right;opacity:.72;white-space:nowrap")
        line = "display:flex;align-items:center;gap:6px;break-inside:avoid"
        lines.append(tag("div", tag("span", name, style=clipped), figure, bar(amount / most), style=line))
    return tag("div", *lines, style="column-width:210px;column-gap:24px")


def folded(summary: object, *parts: object) -> Html:
    return tag("details", tag("summary", summary, style="cursor:pointer;display:list-item"), *parts)


def note(text: object, items: Sequence[object] = (), colour: str = NEUTRAL) -> Html:
    """A remark, which opens to list the first of its items."""
    if len(items):
        lines = [tag("div", code(items[at])) for at in range(min(len(items), LISTED_ITEMS))]
        if len(items) > LISTED_ITEMS:
            lines.append(muted(f"and {len(items) - LISTED_ITEMS:,} more"))
        text = folded(text, tag("div", *lines, style="max-height:12em;overflow:auto;padding-left:14px"))
    return tag("div", text, style=f"border-left:3px solid {colour};padding-left:9px;margin-top:6px")


def picture(png: bytes) -> Html:
    return Html(f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}" style="max-width:100%">')
