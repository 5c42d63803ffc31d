"""The first bytes of a request show whether it would change what a server holds."""

import struct

import pytest
from gpud._system import statements
from gpud._system.server_changes import ENCRYPTED, UNKNOWN, Conversation


def last_doubt(*sent, doubtful=frozenset()):
    said = Conversation()
    return [said.doubt(each, len(each), doubtful) for each in sent][-1]


def http(line, host):
    return line + b" HTTP/1.1\r\nHost: " + host + b"\r\n"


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
        (b"GET /ping HTTP/1.1\r\n", "a GET to /ping"),
        (http(b"POST /token", b"example.org"), "a POST to /token"),
        (http(b"GET /a/resolve/main/b", b"example.org"), "a GET to /a/resolve/main/b"),
        (http(b"HEAD /a/resolve/main/b", b"huggingface.co"), None),
        (http(b"POST /api/datasets/a/b/paths-info/main", b"huggingface.co"), None),
        (http(b"POST /api/repos/create", b"huggingface.co"), "a POST to /api/repos/create"),
        (http(b"GET /a", b"router.huggingface.co"), "a GET to /a"),
        (http(b"GET /a", b"bucket.s3.eu-west-1.amazonaws.com:443"), None),
        (http(b"PUT /a", b"bucket.s3.amazonaws.com"), "a PUT to /a"),
        (http(b"GET /a", b"s3.execute-api.eu-west-1.amazonaws.com"), "a GET to /a"),
        (http(b"GET /a", b"s3.amazonaws.com.example.org"), "a GET to /a"),
        (postgres(b"BEGIN; insert into t values (1)"), "the statement INSERT"),
        (postgres(b"\0UPDATE t SET n = $1", b"P"), "the statement UPDATE"),
        (postgres(b"INSERT INTO t VALUES (1) ON CONFLICT DO NOTHING"), "the statement INSERT"),
        (postgres(b"CREATE TABLE IF NOT EXISTS t (n int); SELECT * FROM t"), None),
        (mysql(b"DELETE FROM t"), "the statement DELETE"),
        (mysql(b"SET NAMES utf8mb4"), None),
        (redis(b"INCRBY", b"runs", b"1"), "the Redis command INCRBY"),
        (redis(b"GET", b"a") + redis(b"EVAL", b"x"), "the Redis command EVAL"),
        (b"MKCOL /a HTTP/1.1\r\n", "a MKCOL to /a"),
        (redis(b"CLIENT", b"SETINFO"), None),
        (redis(b"client", b"PAUSE", b"1"), "the Redis command client"),
        (mongo(b"insert"), "the MongoDB command insert"),
        (mongo(b"find"), None),
        (mongo(b"aggregate") + b"\x02$out\0", "the MongoDB command out"),
        (b"mail FROM:<a@example.org>\r\n", "the SMTP command mail"),
        (b"\x01\0\0\0\x03 a pickle with INSERT INTO in it", UNKNOWN),
        (b"", None),
    ],
)
def test_a_request(request_, name):
    assert last_doubt(request_) == name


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
    assert last_doubt(first) == name


def test_what_follows_on_a_connection():
    get, bind = http(b"GET /", b"huggingface.co"), postgres(b"\0one\0", b"B")
    assert last_doubt(get, b"a body") is None
    signing_in = struct.pack("<I", 32 + (1 << 24)) + bytes(32)
    assert last_doubt(signing_in, b"\x17\x03\x03\0\x05.....") == ENCRYPTED
    assert last_doubt(get + b"Upgrade: websocket\r\n", b"a frame") == UNKNOWN
    assert last_doubt(b"CONNECT example.org:25 HTTP/1.1\r\n", b"anything") == UNKNOWN
    assert last_doubt(postgres(b"one\0SELECT 1", b"P"), bind) is None
    assert "prepared earlier" in last_doubt(postgres(b"BEGIN"), bind)
    assert "prepared earlier" in last_doubt(b"\x05\0\0\0\x17\x01\0\0\0")
    assert "f()" in last_doubt(postgres(b"Sone", b"C") + postgres(b"\0SELECT f()", b"P"))
    assert "too long" in last_doubt(postgres(b"SELECT 1" + b" " * 9000 + b", f()")[:8192])


@pytest.mark.parametrize("frame", [postgres, mysql])
@pytest.mark.parametrize(
    "text",
    [
        b"select pg_catalog.version(); SHOW server_version; SET x = 1; COMMIT",
        b"SELECT count(*), max(n) OVER (PARTITION BY a) FROM t WHERE a IN (1) AND (b OR c)",
        b"WITH s(a, b) AS (VALUES (1, 2)) SELECT a::numeric(4, 1) FROM s, unnest(x) AS u(v)",
        b"SELECT 'f(); DELETE', 'it''s' /* g() */ FROM t -- h()",
        b"(SELECT last_update FROM t) UNION (SELECT 1)",
        b"COPY (SELECT 1) TO STDOUT",
    ],
)
def test_a_statement_that_only_reads(frame, text):
    assert last_doubt(frame(text)) is None


@pytest.mark.parametrize(
    ("request_", "name"),
    [
        (postgres(b"SELECT nextval('secret')"), "nextval()"),
        (postgres(b"SELECT * FROM start_run (1)"), "start_run()"),
        (postgres(b"SELECT count(own.max(1))"), "own.max()"),
        (postgres(b'SELECT "Start Run"/**/(1)'), "start_run_()"),
        (postgres(b"SELECT '\\', f(), ''"), "f()"),
        (postgres(b"SELECT $a$'$a$, f(), $a$'$a$"), "f()"),
        (postgres(b"SELECT 1 # f()"), "f()"),
        (postgres(b"SELECT * INTO kept FROM t"), "INTO"),
        (postgres(b"WITH gone AS (DELETE FROM t RETURNING *) SELECT 1"), "DELETE"),
        (postgres(b"EXPLAIN ANALYZE UPDATE t SET n = 1"), "UPDATE"),
        (postgres(b"SELECT * FROM t FOR UPDATE"), "UPDATE"),
        (postgres(b"SELECT * FROM t FOR SHARE"), "SHARE"),
        (postgres(b"DO $$ BEGIN END $$"), "DO"),
        (postgres(b"NOTIFY jobs"), "NOTIFY"),
        (postgres(b"COPY t FROM STDIN"), "COPY"),
        (postgres(b"CREATE TABLE t (n int)"), "CREATE"),
        (mysql(b"SELECT '\\'', get_lock('secret', 1)"), "get_lock()"),
        (mysql(b"SELECT 1 /*! , f() */"), "cannot read"),
        (mysql(b"SELECT NEXT VALUE FOR runs"), "NEXT"),
        (mysql(b"SET GLOBAL x = 1"), "SET"),
    ],
)
def test_a_statement_that_may_change_something(request_, name):
    assert name in (found := last_doubt(request_))
    assert "secret" not in found


@pytest.mark.parametrize("frame", [postgres, mysql])
def test_no_length_is_taken_for_another_protocols(frame):
    for size in range(300):
        assert last_doubt(frame(b"SELECT 1" + b" " * size)) is None
        assert "f()" in last_doubt(frame(b"SELECT f()" + b" " * size))


DEFINITIONS = [
    ("outer", 'SELECT n FROM public."Next Job"'),
    ("Next Job", "SELECT nextval('jobs') AS n"),
    ("hidden", ""),
    ("über", None),
    ("===", None),
    ("plain", "SELECT count(*) FROM t WHERE (a = 'outer'::text)"),
    ("loop", "SELECT * FROM loop, plain"),
]


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [
        ("SELECT * FROM OUTER", True),
        ('SELECT*FROM"Next Job"x', True),
        ('TABLE "public"."hidden"', True),
        ("SELECT * FROM t, über", True),
        ("SELECT a === b FROM t", True),
        ("SELECT a ===-1", True),
        ("SELECT 'hidden' FROM plain JOIN loop ON a = b", False),
    ],
)
def test_a_read_through_a_view(text, is_refused):
    doubtful = statements.doubtful_names(DEFINITIONS, "PostgreSQL")
    assert bool(last_doubt(postgres(text.encode()), doubtful=doubtful)) == is_refused
    assert "could not check" in last_doubt(postgres(text.encode()), doubtful=None)
