"""Tells from what is sent on a connection whether it may change what a server holds.

A connection passes only if it speaks a protocol that can be read here, and asks for no change.
The tracer imports this file by itself, and then `http_messages` and `statements` too.
"""

from __future__ import annotations

import re

if __package__:
    from gpud._system import http_messages, statements
else:
    import http_messages  # type: ignore[import-not-found,no-redef]
    import statements  # type: ignore[import-not-found,no-redef]

BYTES_READ = 1 << 16
ENCRYPTED = "a request that native code encrypts"
UNKNOWN = "a request in a protocol that gpud cannot read"
_TOO_LONG = "a request that is too long for gpud to read"
_PREPARED = "a statement that was prepared earlier"

#: By protocol: what finds each command, and the commands that change nothing.
_COMMANDS = {
    "Redis": (
        re.compile(rb"(?:^|\r\n)\*\d+\r\n\$\d+\r\n((?i:CLIENT)\r\n\$\d+\r\n\w+|[\w.]+)"),
        rb"CLIENT\s+\S+\s+(SET\w+|GET\w+|ID|INFO|LIST|TRACKING|MAINT_NOTIFICATIONS)"
        rb"|AUTH|HELLO|SELECT|PING|INFO|COMMAND|QUIT|P?SUBSCRIBE|EXISTS|TYPE|P?TTL|DBSIZE"
        rb"|(H|M|HM|JSON\.)?GET|HGETALL|H?KEYS|HVALS|HEXISTS|[HSZ]?SCAN|([HLX]|STR)LEN|LINDEX"
        rb"|[LXZ](REV)?RANGE(BYSCORE)?|[SZ]CARD|SMEMBERS|SISMEMBER|ZSCORE|ZRANK",
    ),
    "MongoDB": (
        re.compile(
            rb"(?:^.{12}\xdd\x07\0\0.{9}[\x01\x02\x10\x12]|\$(?=out\0|merge\0))(\w+)\0", re.DOTALL
        ),
        rb"hello|isMaster|ping|buildInfo|sasl\w+|authenticate|find|getMore|killCursors|count"
        rb"|distinct|aggregate|list\w+|createIndexes|endSessions",
    ),
    "SMTP": (re.compile(rb"^(MAIL) FROM:", re.IGNORECASE), rb""),
}
#: How a client of PostgreSQL, MongoDB or SMTP begins.
_GREETING = re.compile(
    rb"\0\0..(\0\x03\0|\x04\xd2\x16)|.{12}\xd4\x07\0\0|(?i:EHLO|HELO) ", re.DOTALL
)
#: A message to PostgreSQL has a letter and a length.
_POSTGRES = re.compile(rb"[BCDEFHPQSXcdfp]\0")
#: MySQL's commands with a statement, the one that runs a prepared one, and those that only
#: concern the session.
_QUERY, _PREPARE, _EXECUTE, _OF_THE_SESSION = 3, 22, 23, (1, 2, 14, 24, 25, 26, 27, 28, 31)
#: What a client tells a SOCKS proxy, before it begins.
_SOCKS = re.compile(rb"\x05(\x01[\0\x02]|\x02\0\x02|\x01\0[\x01\x03\x04].{5,258})", re.DOTALL)
#: A record for syslog, and what a worker says to its daemon.
_OF_THE_SYSTEM = re.compile(rb"<\d{1,3}>|F\Z")
_TLS = re.compile(rb"[\x14-\x17]\x03[\0-\x04]")
_TLS_DATA = 0x17


def is_http(request: str) -> bool:
    """For a request's name."""
    return bool(re.match("a [A-Z]+ to ", request))


def is_encrypted(start: bytes) -> bool:
    return bool(_TLS.match(start))


def _is_postgres(sent: bytes) -> bool:
    at = 0
    while _POSTGRES.match(sent, at):
        at += 1 + int.from_bytes(sent[at + 1 : at + 5], "big")
    return at == len(sent)


class Conversation:
    """What has been sent on one connection."""

    def __init__(self) -> None:
        self._is_known = self._has_signed_in_to_mysql = False
        #: The names of PostgreSQL's prepared statements that have been read here.
        self._prepared: set[bytes] = set()

    def doubt(self, start: bytes, size: int, doubtful: frozenset[str] | None = None) -> str | None:
        """How to name a request, unless it is harmless. The name leaves out the request's data.

        `doubtful` is as for `statements.doubt`.
        """
        if found := http_messages.REQUEST.match(start):
            is_download = http_messages.is_download(start)
            # What follows a request for a tunnel or an upgrade is in another protocol.
            self._is_known = is_download and not http_messages.header(start, b"upgrade")
            if is_download or found[1] == b"CONNECT":
                return None
            return f"a {found[1].decode()} to {found[2].decode('latin-1')}"
        for protocol, (pattern, reading) in _COMMANDS.items():
            if pattern.match(start):
                self._is_known = True
                changes = (e for e in pattern.findall(start) if not re.fullmatch(reading, e, re.I))
                unread = _TOO_LONG if size > len(start) else None
                names = (each.split()[0].decode() for each in changes)
                return next((f"the {protocol} command {name}" for name in names), unread)
        # MySQL's packets have a length and a count. The two kinds of length can look alike.
        is_packet = size > 4 and int.from_bytes(start[:3], "little") == size - 4
        if is_encrypted(start) and not is_packet:
            return ENCRYPTED if start[0] == _TLS_DATA else None
        is_mysql = self._has_signed_in_to_mysql or (is_packet and not _is_postgres(start))
        if is_mysql and size >= 36 and start[3] in (1, 2):
            self._is_known = self._has_signed_in_to_mysql = True
        elif is_mysql and size > 4 and start[3] == 0:
            return self._of_mysql(start, size, doubtful)
        elif not is_mysql and _POSTGRES.match(start):
            return self._of_postgres(start, size, doubtful)
        self._is_known |= bool(_GREETING.match(start))
        is_harmless = not start or _SOCKS.fullmatch(start) or _OF_THE_SYSTEM.match(start)
        return None if self._is_known or is_harmless else UNKNOWN

    def _of_mysql(self, start: bytes, size: int, doubtful: frozenset[str] | None) -> str | None:
        at = 0
        while at < size:
            end = at + 4 + int.from_bytes(start[at : at + 3], "little")
            if end > len(start) or end == at + 4:
                return _TOO_LONG if end > BYTES_READ else UNKNOWN
            command, text = start[at + 4], start[at + 5 : end].removeprefix(b"\0\x01")
            if command in (_QUERY, _PREPARE):
                if found := statements.doubt(text.decode("latin-1"), "MySQL", doubtful):
                    return found
            elif command == _EXECUTE:
                # Only the server's answer says which statement has this number.
                if not self._has_signed_in_to_mysql:
                    return _PREPARED
            elif command not in _OF_THE_SESSION:
                return UNKNOWN
            at = end
        return None

    def _of_postgres(self, start: bytes, size: int, doubtful: frozenset[str] | None) -> str | None:
        at = 0
        while at < size:
            end = at + 1 + int.from_bytes(start[at + 1 : at + 5], "big")
            kind, texts = start[at : at + 1], [*start[at + 5 : end].split(b"\0", 2), b""]
            if end > len(start):
                return _TOO_LONG if kind in (b"Q", b"P", b"B") else UNKNOWN
            # `F` calls a function, and `d` has rows for a table.
            if end < at + 5 or not _POSTGRES.match(start, at) or kind in (b"F", b"d"):
                return UNKNOWN
            if kind in (b"Q", b"P"):
                text = texts[kind == b"P"].decode("latin-1")
                if found := statements.doubt(text, "PostgreSQL", doubtful):
                    return found
                self._prepared.add(texts[0] if kind == b"P" else b"")
            elif kind == b"B" and texts[1] not in self._prepared:
                return _PREPARED
            at = end
        return None
