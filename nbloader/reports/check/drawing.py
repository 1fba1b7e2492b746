"""The report's pieces of HTML: findings with their images side by side, and the classes' bars."""

from nbloader.reports import markup
from nbloader.reports.check.findings import ERROR, WARNING, Finding, Item
from nbloader.reports.check.scanning import Scan
from nbloader.reports.tiles import png

_SIDE = 104
_GROUPS_DRAWN, _IMAGES_IN_GROUP = 6, 3
_LISTED_IN_VIEW, _NAMES_IN_LINE = 4, 4
_CLASSES_AT_EACH_END = 9
_COLOURS = {ERROR: markup.FAILURE, WARNING: markup.WARNING}

ClassRow = tuple[str, int, str]


def thumbnails(scan: Scan, findings: list[Finding]) -> dict[int, bytes]:
    """Made at once, so that a report draws itself without its source."""
    groups = (group for finding in findings for group in finding.numbers[:_GROUPS_DRAWN])
    drawn = {number for group in groups for number in group[:_IMAGES_IN_GROUP]}
    pictures: dict[int, bytes] = {}
    for part, span in scan.spans():
        numbers = [number for number in drawn if span.start <= number < span.stop]
        found = (
            each.files["image"]
            for each in part.dataset.pipeline.fetched(part.rows[number - span.start] for number in numbers)
        )
        pictures |= {number: png(each.thumbnail(_SIDE)) for number, each in zip(numbers, found, strict=True)}
    return pictures


def line(group: list[Item]) -> str:
    names = [f"{item.key or item.label} ({_remark(item)})" for item in group[:_NAMES_IN_LINE]]
    return " = ".join(names) + (f" and {len(group) - len(names):,} more" if group[len(names) :] else "")


def _remark(item: Item) -> str:
    """Without what the key or the class's name says already."""
    said = ["", *item.key.split("/")[:-1]] if item.key else ["", item.label]
    return ", ".join(each for each in (item.split, item.label, item.detail) if each not in said)


def finding_html(finding: Finding, pictures: dict[int, bytes]) -> markup.Html:
    in_view = _GROUPS_DRAWN if finding.numbers else _LISTED_IN_VIEW
    if finding.numbers:
        pairs = zip(finding.groups[:in_view], finding.numbers, strict=False)
        style = "display:flex;flex-wrap:wrap;gap:8px;margin:6px 0 2px"
        shown = markup.tag("div", *(_side_by_side(*pair, pictures) for pair in pairs), style=style)
    else:
        shown = _lines(finding.groups[:in_view])
    more: object = ""
    if rest := finding.groups[in_view:]:
        end = markup.muted("report.save(path) writes them all.") if rest[markup.LISTED_ITEMS :] else ""
        more = markup.folded(f"{len(rest):,} more", _lines(rest[: markup.LISTED_ITEMS]), end)
    title = markup.tag("div", markup.tag("b", f"{finding.title}."), " ", markup.muted(finding.advice))
    return markup.note(markup.join(title, shown, more), colour=_COLOURS.get(finding.severity, markup.NEUTRAL))


def _lines(groups: list[list[Item]]) -> markup.Html:
    return markup.join(*(markup.tag("div", markup.code(line(group))) for group in groups))


def _side_by_side(group: list[Item], numbers: list[int], pictures: dict[int, bytes]) -> markup.Html:
    frame = f"height:{_SIDE}px;display:flex;align-items:center;justify-content:center;margin-bottom:3px"
    figures = [
        markup.tag(
            "div",
            markup.tag("div", markup.picture(pictures[number]), style=frame),
            markup.tag("div", item.key),
            markup.muted(_remark(item)),
            style=f"width:{_SIDE + 20}px;font-size:11px;line-height:1.3;text-align:center",
        )
        for item, number in zip(group[:_IMAGES_IN_GROUP], numbers, strict=False)
    ]
    if more := len(group) - len(figures):
        figures.append(markup.tag("div", markup.muted(f"+{more:,}"), style=frame))
    style = f"display:flex;flex-wrap:wrap;gap:6px;padding:6px;border:{markup.RULE};border-radius:4px"
    return markup.tag("div", *figures, style=style)


def class_rows(counts: dict[str, dict[str, int]]) -> list[ClassRow]:
    """The largest class first, with its count in each split."""
    names = dict.fromkeys(name for its in counts.values() for name in its)
    amounts = {name: [its.get(name, 0) for its in counts.values()] for name in names}
    rows = [(name, sum(each), " / ".join(f"{count:,}" for count in each)) for name, each in amounts.items()]
    return sorted(rows, key=lambda row: -row[1])


def class_bars(rows: list[ClassRow], splits: list[str]) -> markup.Html:
    legend = [" / ".join(splits)] if len(splits) > 1 else []
    if len(rows) > 2 * _CLASSES_AT_EACH_END:
        legend.append(f"the {_CLASSES_AT_EACH_END} largest and smallest of {len(rows):,}")
        rows = rows[:_CLASSES_AT_EACH_END] + rows[-_CLASSES_AT_EACH_END:]
    return markup.join(markup.muted("; ".join(legend)), markup.bars(rows))
