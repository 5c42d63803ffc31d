"""The first bytes of a request show whether it would change what a server holds."""

import struct

import pytest
from gpud._system.server_changes import describe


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
        (redis(b"INCRBY", b"runs", b"1"), "the Redis command INCR"),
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
