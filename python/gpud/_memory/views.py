"""Formats a memory report as text, and as HTML for a notebook."""

from __future__ import annotations

import html
from collections.abc import Iterator

from gpud._memory.report import MemoryReport, Sample, TensorInfo
from gpud._system.units import format_bytes, format_seconds

_PATHS_SHOWN = 3
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 640, 190, 76, 24, 22

#: The first row is the heading, and the first column is of sizes. A cell may have several lines.
Table = list[list[str]]


def _title(report: MemoryReport) -> str:
    amount = "an unknown amount" if report.used_bytes is None else format_bytes(report.used_bytes)
    return f"learner {report.learner} uses {amount} on {report.device}"


def _tables(report: MemoryReport, top: int) -> list[Table]:
    on_host = report.device == "cpu"
    parts: list[tuple[int | None, str]] = [(report.tensor_bytes, "tensors")]
    parts += [(nbytes, f"  {group}") for group, nbytes in report.groups.items()]
    if on_host and report.uncharged_bytes:
        parts.append((report.uncharged_bytes, "  less what is shared or was never written"))
    parts.append((report.cache_bytes, "allocator cache"))
    parts += [] if on_host else [(report.context_bytes, "CUDA context and libraries")]
    parts.append((report.rest_bytes, "the rest"))
    tables = [
        [["SIZE", "USE"], *([format_bytes(nbytes), use] for nbytes, use in parts)],
        [["SIZE", "HOLDER"], *([format_bytes(each.nbytes), str(each)] for each in report.holders)],
        [["SIZE", "TENSOR", "DEVICE", "GROUP", "HELD BY"], *map(_row, report.tensors[:top])],
    ]
    return [table for table in tables if len(table) > 1]


def _row(tensor: TensorInfo) -> list[str]:
    what = f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]" + " (view)" * tensor.is_view
    paths = tensor.paths[:_PATHS_SHOWN]
    if len(tensor.paths) > len(paths):
        paths.append("and other paths")
    return [format_bytes(tensor.nbytes), what, tensor.device, tensor.group, "\n".join(paths)]


def _remarks(report: MemoryReport, top: int) -> Iterator[str]:
    if more := report.tensor_count - len(report.tensors[:top]):
        yield f"{more:,} of {report.tensor_count:,} tensors are not shown"
    if report.device != "cpu" and report.uncharged_bytes:
        yield f"it also has {format_bytes(report.uncharged_bytes)} of tensors on the host"
    if last := report.last_call:
        which = "call" if last.calls == 1 else f"{last.calls} calls"
        before, peak, after = map(
            format_bytes, (last.before_bytes, last.peak_bytes, last.after_bytes)
        )
        yield f"the last {which}: {before} before, {peak} at the peak, {after} after"
    yield from (f"note: {note}" for note in report.notes)


def _align(table: Table) -> str:
    rows = []
    for *cells, last in table:
        for at, line in enumerate(last.split("\n")):
            rows.append([*("" if at else cell for cell in cells), line])
    size, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].rjust(size), *map(str.ljust, row[1:], widths)]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def text(report: MemoryReport, top: int) -> str:
    parts = [_title(report), *map(_align, _tables(report, top)), "\n".join(_remarks(report, top))]
    return "\n\n".join(filter(None, parts))


def _html_table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        sides = ["right", *["left"] * len(cells)]
        return "".join(
            f'<{tag} style="text-align:{side};white-space:pre-wrap">{html.escape(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=False)
        )

    rows = [row(table[0], "th"), *(row(each, "td") for each in table[1:])]
    return f"<table>{''.join(f'<tr>{each}</tr>' for each in rows)}</table>"


def _plot(history: list[Sample]) -> str:
    """The memory after each call as steps, and each call's peak as a spike."""
    highest = max(max(each.nbytes, each.peak_bytes or 0) for each in history) or 1
    duration, floor = history[-1].seconds or 1.0, _HEIGHT - _BOTTOM

    def x(seconds: float) -> str:
        return f"{_LEFT + (_WIDTH - _LEFT - 8) * seconds / duration:.1f}"

    def y(nbytes: float) -> str:
        return f"{floor - (floor - _TOP) * nbytes / highest:.1f}"

    def label(at_x: object, at_y: object, anchor: str, words: str, fill: str) -> str:
        place = f'x="{at_x}" y="{at_y}" dy="4" text-anchor="{anchor}"'
        return f'<text {place} fill="{fill}">{words}</text>'

    steps = "".join(f"H{x(each.seconds)}V{y(each.nbytes)}" for each in history)
    spikes = "".join(
        f"M{x(each.seconds)} {y(each.nbytes)}V{y(each.peak_bytes)}"
        for each in history
        if each.peak_bytes
    )
    # The text takes the page's colour, so that it can be read in a dark theme.
    ink, blue, orange = "currentColor", "#3b82c4", "#e08a1e"
    end = f"{format_seconds(duration)}, {history[-1].calls:,} calls"
    parts = [
        f'<path d="M{_LEFT} {_TOP}V{floor}H{x(duration)}" fill="none" stroke="{ink}"/>',
        f'<path d="{spikes}" fill="none" stroke="{orange}" stroke-width="1.5"/>',
        f'<path d="M{_LEFT} {floor}{steps}" fill="none" stroke="{blue}" stroke-width="2"/>',
        *(
            label(_LEFT - 6, y(nbytes), "end", format_bytes(nbytes), ink)
            for nbytes in (0, highest // 2, highest)
        ),
        label(_LEFT, floor + 12, "start", "0 s", ink),
        label(x(duration), floor + 12, "end", end, ink),
        label(_LEFT, 8, "start", "after each call", blue),
        label(_LEFT + 110, 8, "start", "peak during it", orange),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'width="{_WIDTH}" style="max-width:100%" font-size="12" font-family="sans-serif" '
        f'role="img" aria-label="memory over time">{"".join(parts)}</svg>'
    )


def page(report: MemoryReport, top: int) -> str:
    parts = [
        f"<p><b>{html.escape(_title(report))}</b></p>",
        _plot(report.history) if report.history else "",
        *map(_html_table, _tables(report, top)),
        *(f"<p>{html.escape(remark)}</p>" for remark in _remarks(report, top)),
    ]
    return f"<div>{''.join(parts)}</div>"
