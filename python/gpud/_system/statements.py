"""Tells whether SQL for PostgreSQL or MySQL is known to change nothing.

The tracer imports this file by itself, so it must import nothing of gpud's.
"""

from __future__ import annotations

import re

#: By dialect: comments and strings, then quoted names. MySQL runs a comment that begins with `!`.
_QUOTED = {
    "PostgreSQL": r"""--[^\r\n]*|/\*(?:(?!/\*).)*?\*/|(?<![\w$])[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'"""
    r"""|(?<![\w$])(\$(?:[^\W\d]\w*)?\$).*?\1|(?P<name>"[^"]*")""",
    "MySQL": r"""(?:--\s|#)[^\n]*|/\*(?!M?!).*?\*/|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    r"""|(?P<name>`[^`]*`)""",
}
#: How a statement begins that reads, or that concerns only its own session.
_READS = (
    r"[( ]*(select|with|values|table|show|desc|describe|explain|declare|fetch|close|use|begin"
    r"|start transaction|commit|end|rollback|savepoint|release|deallocate|discard|(un)?listen"
    r"|reset all|set(?! password| default role)|copy(?= .*\bto stdout\b))\b"
)
#: The first run has made it.
_MAKES_IF_MISSING = r"create (unique )?(table|index|schema|database|extension) if not exists "
_CHANGES = (
    r"\b(update|insert|delete|merge|into|nextval|next value|execute)\b"
    r"|(?<=\bfor )(key )?share\b|\block in\b"
    r"|^(set\b.*\b(global|persist)|(commit|rollback) prepared|explain .*\b(create|refresh)\b)"
)
#: A name before a bracket, unless it is an alias's, a type's or a common table's.
_CALL = r"(?<![\w$.])(?<!\bas )(?<!::)([\w$.]+) ?\((?![\w, ]*\) ?as ?(not )?(materialized ?)?\()"
#: Keywords, types, and functions that only compute.
_PURE = """
    all and any array as between by case copy cube distinct else except exists explain filter from
    group having ilike in index intersect join lateral like limit materialized not offset on or over
    rollup row select sets some then to union using values when where with
    char character date decimal numeric time timestamp varchar varying cast convert
    array_agg avg bool_and bool_or corr count group_concat max min percentile_cont percentile_disc
    stddev stddev_pop stddev_samp string_agg sum var_pop var_samp variance
    cume_dist dense_rank first_value lag last_value lead ntile percent_rank rank row_number
    abs ceil ceiling exp floor greatest least ln log mod pow power rand random round sign sqrt trunc
    coalesce if ifnull isnull nullif
    btrim char_length concat concat_ws decode encode format left length lower lpad ltrim md5
    position quote_ident regexp_replace replace right rpad rtrim split_part strpos substr substring
    trim upper
    age curdate date_add date_format date_part date_sub date_trunc datediff day extract
    from_unixtime month now timezone to_char to_date to_timestamp unix_timestamp year
    array_length array_to_string cardinality generate_series generate_subscripts unnest
    jsonb?_(agg|array_\\w+|build_\\w+|each\\w*|extract\\w*|object\\w*|typeof|unquote) row_to_json
    to_jsonb?
    current_\\w+ database schema user version set_config col_description obj_description format_type
    pg_backend_pid pg_get_\\w+ pg_\\w+_is_visible pg_\\w+_size pg_typeof to_reg\\w+
""".split()  # noqa: SIM905
#: A statement that names no table after one of these can reach no view.
_OF_TABLES = r"\b(from|table|copy)\b"
#: What may use an operator or a cast, which in PostgreSQL can be anyone's function.
_COMPUTING = r"^(?!set\b).*([-+*/<>=~!@#%^&|?:]|\b(cast|in|i?like|between|similar)\b|\([^)]*\d)"
#: Among the doubtful names, it says that a read can have an effect whatever it names.
ANY_READ = "gpudanyread"


def doubt(text: str, dialect: str, doubtful: frozenset[str] | None) -> str | None:
    """How to name the part that may change something, if there is one. It leaves out all data.

    `doubtful` comes from `doubtful_names`. Without it, any table may be a view that has an effect.
    """
    if (code := _code(text, dialect)) is None:
        return "a statement that gpud cannot read"
    for statement in (" ".join(each.split()) for each in code.split(";")):
        if not statement or re.match(_MAKES_IF_MISSING, statement):
            continue
        if not re.match(_READS, statement):
            return f"the statement {statement.split()[0].upper()}"
        for name in (each[1] for each in re.finditer(_CALL, statement)):
            if not re.fullmatch("|".join(_PURE), name.removeprefix("pg_catalog.")):
                return f"a statement that calls {name}()"
        if found := re.search(_CHANGES, statement):
            return f"a statement with {found[0].split()[0].upper()}"
        if doubtful is None:
            is_computing = dialect == "PostgreSQL" and re.search(_COMPUTING, statement)
            if is_computing or re.search(_OF_TABLES, statement):
                return "a read on a connection whose views gpud could not check"
        elif ANY_READ in doubtful and re.search(r"\b(select|values|table)\b", statement):
            return "a read from a database whose casts or operators may have an effect"
        for word in _words(statement) if doubtful else ():
            if _key(word) in (doubtful or ()):
                return f"a statement that uses {word.rstrip('_')}, which may have an effect"
    return None


def doubtful_names(definitions: list[tuple[str, str | None]], dialect: str) -> frozenset[str]:
    """Those that a statement cannot use without the risk of an effect.

    `definitions` has each name that stands for code, with the query that it runs, if that is known.
    """
    pending: list[str] = []
    users: dict[str, list[str]] = {}
    for name, query in definitions:
        if not query or doubt(query, dialect, frozenset()):
            pending.append(_key(name))
        else:
            for word in _words(_code(query, dialect) or ""):
                users.setdefault(_key(word), []).append(_key(name))
    for each in pending:
        pending += users.pop(each, ())
    return frozenset(pending)


def _code(text: str, dialect: str) -> str | None:
    """In lower case, without comments and strings. None if one of those does not end."""

    def blank(found: re.Match[str]) -> str:
        if not found["name"]:
            return " "
        # A quoted name needs no space around it, and is never a keyword.
        is_joined = text[found.start() - 1 : found.start()] == "."
        return " " * (not is_joined) + re.sub(r"\W", "_", found["name"][1:-1]) + "_ "

    code = re.sub(_QUOTED[dialect], blank, text, flags=re.DOTALL).lower()
    return None if re.search(r"""['"`]|/\*""", code) else code.replace("_ .", "_.")


def _words(code: str) -> list[str]:
    """Its names and its operators. The end of one of those may be the next number's sign."""
    words = re.findall(r"[\w$\x80-\U0010ffff]+|[-+*/<>=~!@#%^&|?]+", code)
    return words + [each.rstrip("+-") for each in words if each[-1] in "+-" and each.strip("+-")]


def _key(word: str) -> str:
    """The same however the name is quoted or encoded."""
    if not re.search(r"[\w\x80-\U0010ffff]", word):
        return word.replace(" ", "_")
    return re.sub("[^a-z0-9]", "", word.lower()) or "_"
