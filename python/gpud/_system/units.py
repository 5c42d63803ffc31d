"""Formats sizes and durations for people, in the same way as the CLI."""

from __future__ import annotations


def format_bytes(count: int | None) -> str:
    if count is None:
        return "unknown"
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3f} s" if seconds < 0.1 else f"{seconds:.1f} s"
