"""The first bytes of a request show whether it would change what a server holds."""

import struct

import pytest
from gpud._system.server_changes import ENCRYPTED, UNKNOWN, describe, shows_protocol, unreadable


def postgres(text, kind=b"Q"):
    return kind + struct.pack(">I", len(text) + 5) + text + b"\0"


def mysql(text):
    return struct.pack("<I", len(text) + 1) + b"\x03" + text


def redis(*words):
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(e), e) for e in words)


def mongo(command):
    return struct.pack("<5IBI", 99, 1, 0, 2013, 0, 0, 70) + b"\x02" + command + b"\0"


@pytest.mark.parametrize(
    ("request_", "name"),
    [
        (b"POST /runs?key=secret HTTP/1.1\r\n", "a POST to /runs"),
        (b"PUT /tokens.txt HTTP/1.1\r\n", "a PUT to /tokens.txt"),
        (b"GET /model HTTP/1.1\r\n", None),
        (b"POST /api/datasets/a/b/paths-info/main HTTP/1.1\r\n", None),
        (postgres(b"BEGIN; insert into t values (1)"), "the statement insert into"),
        (postgres(b"\0UPDATE t SET n = $1", b"P"), "the statement UPDATE"),
        (postgres(b"INSERT INTO t VALUES (1) ON CONFLICT DO NOTHING"), None),
        (postgres(b"CREATE TABLE IF NOT EXISTS t (n int); SELECT * FROM t FOR UPDATE"), None),
        (mysql(b"DELETE FROM t"), "the statement DELETE FROM"),
        (mysql(b"SET NAMES utf8mb4"), None),
        (redis(b"INCRBY", b"runs", b"1"), "the Redis command INCRBY"),
        (redis(b"GET", b"a") + redis(b"EVAL", b"x"), "the Redis command EVAL"),
        (b"MKCOL /a HTTP/1.1\r\n", "a MKCOL to /a"),
        (redis(b"CLIENT", b"SETINFO"), None),
        (mongo(b"insert"), "the MongoDB command insert"),
        (mongo(b"find"), None),
        (b"mail FROM:<a@example.org>\r\n", "the SMTP command mail"),
        (b"\x01\0\0\0\x03 a pickle with INSERT INTO in it", None),
        (b"", None),
    ],
)
def test_a_request(request_, name):
    assert describe(request_, len(request_)) == name


@pytest.mark.parametrize(
    ("first", "name"),
    [
        (b"CONNECT example.org:443 HTTP/1.1\r\n", None),
        (struct.pack(">II", 8, 80877103), None),
        (struct.pack(">II", 20, 196608) + b"user\0alice\0\0", None),
        (struct.pack("<I", 40 + (1 << 24)) + bytes(40), None),
        (redis(b"HELLO", b"3"), None),
        (mongo(b"hello"), None),
        (b"ehlo example.org\r\n", None),
        (b"\x05\x01\0", None),
        (b"\x16\x03\x01\0\x05hello", None),
        (b"\x17\x03\x03\0\x05.....", ENCRYPTED),
        (b"AMQP\0\0\x09\x01", UNKNOWN),
        (b"PRI * HTTP/2.0\r\n", UNKNOWN),
        (b"incr runs 1\r\n", UNKNOWN),
    ],
)
def test_a_connections_first_bytes(first, name):
    assert unreadable(first, shows_protocol(first, len(first))) == name
