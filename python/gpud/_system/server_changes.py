"""Tells from its first bytes whether a request would change what a server holds.

The tracer imports this file by itself, so it must import nothing of gpud's.
"""

from __future__ import annotations

import re

BYTES_READ = 4096

_HTTP = re.compile(rb"(POST|PUT|PATCH|DELETE) ([^\s?]+)\S* HTTP/")
#: A download may begin by signing in, and Hugging Face's by asking about files, with such a method.
_PREPARES_TO_READ = re.compile(rb"/(token|oauth2?|login|paths-info)(/|$)")
_STATEMENT = re.compile(
    rb"(INSERT|REPLACE|MERGE)\s+INTO|DELETE\s+FROM|UPDATE(?=\s+\S+\s+SET\s)|TRUNCATE(?=\s)"
    rb"|(DROP|ALTER)\s+(TABLE|SCHEMA|DATABASE)|COPY(?=\s[^;]{1,500}FROM\s+STDIN)",
    re.IGNORECASE,
)
_ONLY_IF_MISSING = re.compile(rb"\sDO\s+NOTHING", re.IGNORECASE)
_COMMANDS = {
    "Redis": re.compile(
        rb"\*\d+\r\n\$\d+\r\n([HMP]?SET|H?INCR|DECR|B?[LRS]P(USH|OP)|[SZX]ADD|[LSZ]REM|H?DEL"
        rb"|UNLINK|APPEND|FLUSH|PUBLISH|MULTI)",
        re.IGNORECASE,
    ),
    "MongoDB": re.compile(
        rb".{12}\xdd\x07\0\0.{9}\x02(insert|update|delete|findAndModify|drop)\0", re.DOTALL
    ),
    "SMTP": re.compile(rb"(MAIL) FROM:", re.IGNORECASE),
}


def describe(start: bytes, size: int) -> str | None:
    """How to name the request, or None if it shows no change. It leaves out the request's data."""
    if found := _HTTP.match(start):
        path = found[2].decode("ascii", "replace")
        return None if _PREPARES_TO_READ.search(found[2]) else f"a {found[1].decode()} to {path}"
    if _is_sql(start, size) and (found := _STATEMENT.search(start)):
        return None if _ONLY_IF_MISSING.search(start) else f"the statement {found[0].decode()}"
    for protocol, pattern in _COMMANDS.items():
        if found := pattern.match(start):
            return f"the {protocol} command {found[1].decode()}"
    return None


def _is_sql(start: bytes, size: int) -> bool:
    """Whether it is framed as PostgreSQL's or MySQL's clients frame a statement."""
    header = (size - 4).to_bytes(4, "little", signed=True)
    return start.startswith((b"Q\0", b"P\0", header + b"\x03", header + b"\x16"))
