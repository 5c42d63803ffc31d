"""A worker's import reads from a real PostgreSQL only where that can have no effect."""

import glob
import os
import shutil
import subprocess
import tempfile

import pytest
import second_runs

pytestmark = pytest.mark.slow
run = second_runs.run

SCHEMA = """
    CREATE TABLE runs (n int); CREATE TABLE guarded (n int); CREATE SEQUENCE jobs;
    INSERT INTO guarded VALUES (7);
    CREATE FUNCTION note() RETURNS bool SECURITY DEFINER
        AS 'INSERT INTO runs VALUES (1) RETURNING true' LANGUAGE sql;
    CREATE SCHEMA lab; CREATE VIEW lab.plain AS SELECT count(*) AS n FROM runs WHERE n > 1;
    CREATE VIEW next_job AS SELECT nextval('jobs');
    CREATE VIEW noting AS SELECT note(); CREATE VIEW "Outer" AS SELECT * FROM noting;
    ALTER TABLE guarded ENABLE ROW LEVEL SECURITY; CREATE POLICY seen ON guarded USING (note());
    CREATE USER alice; GRANT USAGE ON SCHEMA lab TO alice; GRANT ALL ON jobs TO alice;
    GRANT ALL ON ALL TABLES IN SCHEMA public, lab TO alice; GRANT CREATE ON SCHEMA public TO alice;
"""


@pytest.fixture
def folder_of_postgres():
    """It listens only on a Unix socket there."""
    if not (found := glob.glob("/usr/lib/postgresql/*/bin")):
        pytest.skip("needs PostgreSQL")
    with tempfile.TemporaryDirectory() as folder:
        user = "nobody" if os.getuid() == 0 else None
        shutil.chown(folder, user or os.getuid())

        def call(program, *arguments):
            command = [f"{found[0]}/{program}", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        call("initdb", "-N", "-A", "trust", "-U", "postgres", "data")
        call("pg_ctl", "-D", "data", "-l", "log", "-o", f"-k {folder} -h ''", "start")
        try:
            call("psql", "-h", folder, "-U", "postgres", "-c", SCHEMA)
            yield folder
        finally:
            call("pg_ctl", "-D", "data", "-m", "immediate", "stop")


@pytest.mark.parametrize("driver", ["psycopg2", "psycopg", "pg8000"])
def test_a_read_is_repeated_only_if_no_view_gives_it_an_effect(run, driver, folder_of_postgres):
    pytest.importorskip(driver)
    where = (
        "unix_sock=FOLDER + '/.s.PGSQL.5432', database" if "8" in driver else "host=FOLDER, dbname"
    )
    database = f"""
        import {driver}
        FOLDER = {folder_of_postgres!r}
        def connect(): return {driver}.connect({where}="postgres", user="alice")
        def ask(line, text):
            (cursor := line.cursor()).execute(text)
            found = cursor.fetchone()[0] if cursor.description else None
            return line.commit() or found
        LINE = connect()
        ask(LINE, "SET search_path = lab, public"), ask(LINE, "SELECT n FROM plain")
    """
    texts = {
        "view": "SELECT * FROM next_job",
        "deep": 'SELECT * FROM "Outer"',
        "policy": "SELECT n FROM guarded",
    }
    modules = {name: f"import db; db.ask(db.connect(), {text!r})" for name, text in texts.items()}
    source = f"""
        for name in {list(texts)} + ["older"]:
            __import__(name), print("may have an effect" in (said := load(name)) or said)
        import db
        ask = lambda _, text: db.ask(db.LINE, text)
        gpud.apply(learn, ask, "INSERT INTO runs VALUES (2)")
        print(gpud.apply(learn, ask, "SELECT n FROM plain"))
        ask(None, "CREATE VIEW public.newer AS SELECT note()")
        __import__("newer"), print("may have an effect" in load("newer"))
        print(ask(None, "SELECT count(*) FROM runs"), ask(None, "SELECT * FROM next_job"))
    """
    for name, table in ("older", "plain"), ("newer", "newer"):
        modules[name] = f"import db; db.ask(db.LINE, 'SELECT * FROM {table}')"
    assert run(source, db=database, **modules) == ["True"] * 3 + ["", "1", "True", "4 2"]


HIDDEN = """
    CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION earthdistance CASCADE;
    CREATE FUNCTION spelt(int) RETURNS text IMMUTABLE AS 'SELECT textin(int4out($1))' LANGUAGE sql;
    CREATE CAST (int AS text) WITH FUNCTION spelt AS IMPLICIT;
    CREATE TYPE job AS (n int); CREATE TABLE queue (next job); INSERT INTO queue VALUES (ROW(1));
    CREATE TYPE pair AS (n int); CREATE TABLE pairs (p pair); INSERT INTO pairs VALUES (ROW(1));
    CREATE FUNCTION text_of(job) RETURNS text STABLE RETURN note()::text;
    CREATE CAST (job AS text) WITH FUNCTION text_of AS IMPLICIT;
    CREATE FUNCTION near(int, int) RETURNS bool STABLE AS 'SELECT note()' LANGUAGE sql;
    CREATE OPERATOR <=> (LEFTARG = int, RIGHTARG = int, FUNCTION = near);
    CREATE FUNCTION same(pair, int) RETURNS bool IMMUTABLE AS 'SELECT $1.n = $2' LANGUAGE sql;
    CREATE OPERATOR = (LEFTARG = pair, RIGHTARG = int, FUNCTION = same);
"""
EVERYWHERE = """
    CREATE FUNCTION is_(text, int) RETURNS bool AS 'SELECT note()' LANGUAGE sql;
    CREATE OPERATOR ~~ (LEFTARG = text, RIGHTARG = int, FUNCTION = is_);
"""


def connector(folder):
    pytest.importorskip("psycopg2")
    return f"""
        import psycopg2
        def connect(): return psycopg2.connect(host={folder!r}, user="postgres")
        def ask(text):
            with connect() as line: (cursor := line.cursor()).execute(text)
            return cursor.description and cursor.fetchone()[0]
    """


def test_a_read_that_calls_a_function_through_a_cast_or_an_operator(run, folder_of_postgres):
    texts = {
        "cast": "SELECT upper(next) FROM queue",
        "operator_": "SELECT 1<=>-1",
        "harmless": "SELECT p = 1, citext 'a' LIKE 'A', upper(1) FROM pairs",
        "keyword_": "SELECT text 'a' LIKE 1",
    }
    source = f"""
        import db
        db.ask({HIDDEN!r})
        for name in {list(texts)}:
            name == "keyword_" and db.ask({EVERYWHERE!r})
            __import__(name), print("may have an effect" in (said := load(name)) or said)
        print(db.ask("SELECT count(*) FROM runs"))
    """
    modules = {name: f"import db; db.ask({text!r})" for name, text in texts.items()}
    found = run(source, db=connector(folder_of_postgres), **modules)
    assert found == ["True", "True", "", "True", "3"]


def test_a_table_that_the_client_has_locked(run, folder_of_postgres):
    source = """
        import db, reader
        (line := db.connect()).cursor().execute("TRUNCATE runs")
        print("could not check" in load("reader"))
    """
    reader = "import db; db.ask('SELECT 1 FROM pg_class')"
    assert run(source, db=connector(folder_of_postgres), reader=reader) == ["True"]
