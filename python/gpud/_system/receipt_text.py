"""Words a receipt from its fields. The kernel's front uses this without the dataclasses."""

from __future__ import annotations

import html
from collections.abc import Mapping
from typing import Any

from gpud._system.units import format_bytes, format_seconds


def sentence(fields: Mapping[str, Any], devices: list[str]) -> str:
    nbytes, outcome = fields["freed_bytes"], fields["outcome"]
    freed = "an unknown amount" if nbytes is None else format_bytes(nbytes)
    place = f" on {', '.join(devices)}" if devices else ""
    text = f"freed {freed}{place} in {format_seconds(fields['seconds'])}, {outcome}"
    if outcome == "not freed" and fields["residual_bytes"] is not None:
        text += f" ({format_bytes(fields['residual_bytes'])} left)"
    if fields["reason"]:
        text += f": {fields['reason']}"
    if (snapshot_bytes := fields.get("snapshot_bytes")) is not None:
        place = "disk" if fields.get("is_on_disk") else "host memory"
        text += f"; its snapshot holds {format_bytes(snapshot_bytes)} of {place}"
    return text


def as_html(text: str, outcome: str | None) -> str:
    """With a dot whose colour shows the outcome."""
    colour = {"verified": "#2e8540", "not freed": "#d1242f"}.get(outcome or "", "#b8860b")
    return f'<span style="color:{colour}">&#9679;</span> {html.escape(text)}'
