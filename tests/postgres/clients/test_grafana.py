"""The forms of SQL that Grafana's PostgreSQL data source sends, replayed without Grafana.

They follow its postgresMetaQuery.ts, for connecting and the query builder, and its macros.go.
"""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from conftest import Connection

TEN = int(datetime(2024, 3, 1, 10, tzinfo=UTC).timestamp())
# $__timeFilter(ts)
TIME_FILTER = "ts BETWEEN '2024-03-01T10:15:00.251Z' AND '2024-03-01T13:20:11.5Z'"
PATH = "string_to_array(current_setting('search_path'),',')"
ON_PATH = f"""quote_ident(table_schema) IN (
    SELECT CASE WHEN trim(s[i]) = '"$user"' THEN user ELSE trim(s[i]) END
    FROM generate_series(array_lower({PATH},1), array_upper({PATH},1)) as i, {PATH} s)"""


def test_connecting(db: Connection) -> None:
    for ping in [";", "-- ping"]:
        assert db.execute(ping).description is None
    version = "SELECT current_setting('server_version_num')::int/100 as version"
    assert db.execute(version).fetchall() == [(1600,)]
    assert db.execute("SELECT extversion FROM pg_extension WHERE extname = 'timescaledb'").fetchall() == []


def test_the_query_builder_lists_tables(db: Connection) -> None:
    sql = f"""SELECT CASE WHEN {ON_PATH} THEN quote_ident(table_name)
            ELSE quote_ident(table_schema) || '.' || quote_ident(table_name) END AS "table"
        FROM information_schema.tables
        WHERE quote_ident(table_schema) NOT IN ('information_schema', 'pg_catalog')
        ORDER BY CASE WHEN {ON_PATH} THEN 0 ELSE 1 END, 1"""
    assert db.execute(sql).fetchall() == [("hourly",), ("sales",), ("system.rejects",)]


@pytest.mark.parametrize("table", ["'hourly'", "'public.hourly'"])
def test_the_query_builder_lists_columns(db: Connection, table: str) -> None:
    sql = f"""SELECT quote_ident(column_name) AS "column", data_type AS "type"
        FROM information_schema.columns
        WHERE CASE WHEN array_length(parse_ident({table}),1) = 2
            THEN quote_ident(table_schema) = (parse_ident({table}))[1]
                AND quote_ident(table_name) = (parse_ident({table}))[2]
            ELSE quote_ident(table_name) = {table} AND {ON_PATH} END"""
    assert [(column.strip('"'), kind) for column, kind in db.execute(sql)] == [
        ("hour", "timestamp with time zone"),
        ("country", "text"),
        ("orders", "bigint"),
        ("revenue", "numeric"),
    ]


def test_a_time_series_panel_is_answered_from_the_view(db: Connection) -> None:
    # $__timeGroupAlias(ts, '1h')
    sql = f"""SELECT floor(extract(epoch from ts)/3600)*3600 AS "time", country AS metric, sum(price)
        FROM sales WHERE {TIME_FILTER} GROUP BY 1, 2 ORDER BY 1"""
    assert db.execute(sql).fetchall() == [(TEN, "DE", Decimal("5.00")), (TEN + 7200, "FR", Decimal("0.01"))]
    assert ("views", "hourly") in db.execute(f"EXPLAIN {sql}").fetchall()


@pytest.mark.parametrize(
    ("macro", "column", "condition", "expected"),
    [
        ("time", 'ts AS "time"', TIME_FILTER, datetime(2024, 3, 1, 10, 45, tzinfo=UTC)),
        ("timeEpoch", 'extract(epoch from ts) as "time"', TIME_FILTER, TEN + 2700),
        ("timeGroup", "floor(extract(epoch from ts)/0.5)*0.5", "true", TEN + 900),
        ("timeGroup", "floor(extract(epoch from ts)/2.592e+06)*2.592e+06", "true", TEN - TEN % 2592000),
        ("timeFrom", "country", "ts >= '2024-03-01T12:00:00.123456789Z'", "FR"),
        ("unixEpochFilter", "country", "customer >= 1709287200 AND customer <= 9709287200", "FR"),
        ("unixEpochGroup", "floor((customer)/300)*300", "paid", 9_000_000_000),
    ],
)
def test_macros(db: Connection, macro: str, column: str, condition: str, expected: object) -> None:
    sql = f"SELECT {column} FROM sales WHERE {condition} ORDER BY 1 LIMIT 1"
    assert db.execute(sql).fetchall() == [(expected,)], macro
