"""Tells from its first bytes whether a request may change what a server holds.

A connection passes only if it speaks a protocol that can be read here, and asks for no change.
The tracer imports this file by itself, so it must import nothing of gpud's.
"""

from __future__ import annotations

import re

BYTES_READ = 4096
ENCRYPTED = "a request that native code encrypts"
UNKNOWN = "a request in a protocol that gpud cannot read"

_HTTP = re.compile(rb"([A-Z]{3,16}) ([^\s?]+)(\S* HTTP/1\.|\S{2000})")
_READING_METHODS = (b"GET", b"HEAD", b"OPTIONS", b"CONNECT", b"PROPFIND")
#: A download may begin by signing in, and Hugging Face's by asking about files, with any method.
_PREPARES_TO_READ = re.compile(rb"/(token|oauth2?|login|paths-info)(/|$)")
_STATEMENT = re.compile(
    rb"(INSERT|REPLACE|MERGE)\s+INTO|DELETE\s+FROM|UPDATE(?=\s+\S+\s+SET\s)|TRUNCATE(?=\s)"
    rb"|(DROP|ALTER)\s+(TABLE|SCHEMA|DATABASE)|COPY(?=\s[^;]{1,500}FROM\s+STDIN)"
    rb"|\bCALL(?=\s+[\w.]+\s*\()",
    re.IGNORECASE,
)
_ONLY_IF_MISSING = re.compile(rb"\sDO\s+NOTHING", re.IGNORECASE)
#: By protocol: what finds each command, and the commands that change nothing.
_COMMANDS = {
    "Redis": (
        re.compile(rb"(?:^|\r\n)\*\d+\r\n\$\d+\r\n([\w.]+)"),
        rb"AUTH|HELLO|CLIENT|SELECT|PING|INFO|COMMAND|QUIT|P?SUBSCRIBE|EXISTS|TYPE|P?TTL|DBSIZE"
        rb"|(H|M|HM|JSON\.)?GET|HGETALL|H?KEYS|HVALS|HEXISTS|[HSZ]?SCAN|([HLX]|STR)LEN|LINDEX"
        rb"|[LXZ](REV)?RANGE(BYSCORE)?|[SZ]CARD|SMEMBERS|SISMEMBER|ZSCORE|ZRANK",
    ),
    "MongoDB": (
        re.compile(rb"^.{12}\xdd\x07\0\0.{9}[\x01\x02\x10\x12](\w+)\0", re.DOTALL),
        rb"hello|isMaster|ping|buildInfo|sasl\w+|authenticate|find|getMore|killCursors|count"
        rb"|distinct|aggregate|list\w+|createIndexes|endSessions",
    ),
    "SMTP": (re.compile(rb"^(MAIL) FROM:", re.IGNORECASE), rb""),
}
#: How a client of PostgreSQL, MongoDB or SMTP begins.
_GREETING = re.compile(
    rb"\0\0..(\0\x03\0|\x04\xd2\x16)|.{12}\xd4\x07\0\0|(?i:EHLO|HELO) ", re.DOTALL
)
#: What a client tells a SOCKS proxy, before it begins.
_SOCKS = re.compile(rb"\x05(\x01[\0\x02]|\x02\0\x02|\x01\0[\x01\x03\x04].{5,258})", re.DOTALL)
#: A record for syslog, and what a worker says to its daemon.
_OF_THE_SYSTEM = re.compile(rb"<\d{1,3}>|F\Z")
_TLS = re.compile(rb"[\x14-\x17]\x03[\0-\x04]")
_TLS_DATA = 0x17


def describe(start: bytes, size: int) -> str | None:
    """How to name the request, or None if it shows no change. It leaves out the request's data."""
    if found := _HTTP.match(start):
        is_read = found[1] in _READING_METHODS or _PREPARES_TO_READ.search(found[2])
        return None if is_read else f"a {found[1].decode()} to {found[2].decode('latin-1')}"
    if _is_sql(start, size) and (found := _STATEMENT.search(start)):
        return None if _ONLY_IF_MISSING.search(start) else f"the statement {found[0].decode()}"
    for protocol, (pattern, reading) in _COMMANDS.items():
        for command in pattern.findall(start) if pattern.match(start) else ():
            if not re.fullmatch(reading, command, re.IGNORECASE):
                return f"the {protocol} command {command.decode()}"
    return None


def _is_sql(start: bytes, size: int) -> bool:
    """Whether it is framed as PostgreSQL's or MySQL's clients frame a statement."""
    header = (size - 4).to_bytes(4, "little", signed=True)
    return start.startswith((b"Q\0", b"P\0", header + b"\x03", header + b"\x16"))


def is_encrypted(start: bytes) -> bool:
    return bool(_TLS.match(start))


def shows_protocol(start: bytes, size: int) -> bool:
    """Whether `describe` can judge what is sent on a connection from here on."""
    signs_in_to_mysql = size > 36 and start[:4] == (size - 4 + (1 << 24)).to_bytes(8, "little")[:4]
    patterns = _HTTP, _GREETING, *(pattern for pattern, _ in _COMMANDS.values())
    return signs_in_to_mysql or _is_sql(start, size) or any(e.match(start) for e in patterns)


def unreadable(start: bytes, is_known: bool) -> str | None:
    """How to name what `describe` cannot judge. `is_known` if the protocol has shown."""
    if is_encrypted(start):
        return ENCRYPTED if start[0] == _TLS_DATA else None
    is_harmless = not start or _SOCKS.fullmatch(start) or _OF_THE_SYSTEM.match(start)
    return None if is_known or is_harmless else UNKNOWN
