"""A report as text or as Markdown."""

import itertools
from typing import Any

_HEADERS = {
    "Costs": ["Cost", "gpud", "Ray", "Ray / gpud", "Floor", "gpud / floor", "Target"],
    "Growth": ["Growth", "Larger", "Ray", "Ray / gpud", "Smaller", "Ratio", "Target"],
    "Kernel": ["In the kernel", "gpud", "Ray", "Ray / gpud", "Without gpud", "Ratio", "Target"],
    "GPU": ["On the GPU", "gpud", "Ray", "Ray / gpud", "Without gpud", "Ratio", "Target"],
}
_VERDICTS = {True: "holds", False: "MISSED", None: "not judged"}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _figure(column: dict[str, Any] | None, unit: str) -> str:
    if column is None:
        return ""
    median, (low, high) = column["median"], column["quartiles"]
    spread = f" ±{(high - low) / 2 / median:.0%}" if median and column["samples"][1:] else ""
    if unit == "s":
        median, unit = (median * 1e6, "µs") if median < 1e-3 else (median * 1e3, "ms")
    return f"{_number(median)} {unit}{spread}"


def _cells(line: dict[str, Any]) -> list[str]:
    gpud, ray, base = (_figure(line.get(name), line["unit"]) for name in ("gpud", "ray", "base"))
    over_gpud, over_base = (
        "" if line[name] is None else f"{_number(line[name])}x"
        for name in ("ray_over_gpud", "gpud_over_base")
    )
    targets = "; ".join(f"{t['text']}: {_VERDICTS[t['holds']]}" for t in line["targets"])
    base = ", ".join(filter(None, (base, line["base_is"])))
    return [line["label"], gpud, ray, over_gpud, base, over_base, targets]


def layout(rows: list[list[str]], markdown: bool) -> str:
    """The first row is the header. A column with nothing under its header is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    kept = [list(row) for row in zip(*columns, strict=True)]
    if markdown:
        head, *body = (f"| {' | '.join(row)} |" for row in kept)
        return "\n".join([head, "|" + "---|" * len(columns), *body])
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in kept)


def render(report: dict[str, Any], markdown: bool) -> str:
    tables = [
        layout([_HEADERS[name], *map(_cells, lines)], markdown)
        for name, lines in itertools.groupby(report["lines"], lambda line: line["table"])
    ]
    verdicts = [target["holds"] for line in report["lines"] for target in line["targets"]]
    notes = [
        f"{'; '.join(report['machine'].values())}.",
        "Figures are medians, ± half the distance between the quartiles.",
        f"Of {len(verdicts)} targets, {verdicts.count(True)} hold, {verdicts.count(False)} are "
        f"missed and {verdicts.count(None)} are not judged.",
        *report["notes"],
    ]
    return "\n\n".join([*tables, "\n".join(notes)])
