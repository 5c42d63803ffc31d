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
    r"(?<!for )(?<!key )\bupdate\b|\b(insert|delete|merge|into|nextval|next value|execute)\b"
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


def doubt(text: str, dialect: str) -> str | None:
    """How to name the part that may change something, if there is one. It leaves out all data."""

    def blank(found: re.Match[str]) -> str:
        return re.sub(r"\W", "_", found["name"][1:-1]) + "_" if found["name"] else " "

    code = re.sub(_QUOTED[dialect], blank, text, flags=re.DOTALL).lower()
    if re.search(r"""['"`]|/\*""", code):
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
    return None
