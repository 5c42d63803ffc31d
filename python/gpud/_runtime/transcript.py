"""Adds to a submitted call's output what goes only to its client, which may be gone.

That is its log records and, in a notebook, what it displays. A later wait shows them as text.
"""

from __future__ import annotations

from typing import Any

from gpud._runtime import asking, streams

#: A record comes once for each logger that has handlers in the client.
_last_record: object = None


def note(line: str) -> None:
    if asking.submitted is not None:
        streams.note(f"{line}\n")


def note_notice(topic: str, value: Any) -> None:
    global _last_record
    if topic == "log":
        fields = value[1]
        if (record := (fields["created"], fields["msg"])) != _last_record:
            _last_record = record
            line = f"{fields['levelname']}:{fields['name']}:{fields['msg']}"
            note("\n".join(filter(None, [line, fields["exc_text"]])))
    elif topic == "display" and value[0] == "publish" and not value[1].get("update"):
        text = str(value[1]["data"].get("text/plain", "<"))
        # One that has no text of its own has its default repr.
        if not text.startswith("<"):
            note(text)
