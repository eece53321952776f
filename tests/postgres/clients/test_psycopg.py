"""psycopg 3: values, parameters, prepared statements, cancellation and the session."""

import math
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

import psycopg
import pytest
from psycopg import errors

from conftest import Connection, define, post

FIRST = datetime(2024, 3, 1, 10, 15, 0, 250000, UTC)
SALE = (FIRST, "FR", 2, 9_000_000_000, Decimal("19.99"), 0.5, True, date(2024, 4, 1))
ENDLESS = "generate_series(1, 1000000000000000)"


def value(db: Connection, sql: str, *params: object, binary: bool = False) -> Any:
    [(only,)] = db.execute(sql, params or None, binary=binary).fetchall()
    return only


@pytest.mark.parametrize("binary", [False, True])
def test_stored_types_and_nulls_arrive_whole(db: Connection, binary: bool) -> None:
    rows = db.execute("SELECT * FROM sales ORDER BY ts", binary=binary).fetchall()
    assert rows[0] == SALE
    assert rows[2][2:] == (None, None, Decimal("0.01"), None, None, None)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (f"'-{'9' * 30}.12345678'::DECIMAL(38, 8)", Decimal(f"-{'9' * 30}.12345678")),
        ("'-inf'::DOUBLE", -math.inf),
        ("0.1::DOUBLE + 0.2", 0.1 + 0.2),
        ("INTERVAL '1 day 90 minutes'", timedelta(days=1, minutes=90)),
        ("NULL::INTERVAL", None),
        ("NULL", None),
        ("TIMESTAMP '2024-01-01' - TIMESTAMP '2024-01-02 00:00:01'", -timedelta(days=1, seconds=1)),
        ("TIMESTAMP '2024-03-01 15:45:00.25' AT TIME ZONE 'Asia/Kolkata'", FIRST),
        ("TIME '01:02:03'", time(1, 2, 3)),
        ("row_number() OVER ()", 1),
        ("['a b', NULL, 'NULL', '\"']", ["a b", None, "NULL", '"']),
        ("[1, NULL]", [1, None]),
        ("[[1], [2]]", [[1], [2]]),
        ("{'a': 1}", {"a": 1}),
        ("""'{"a": [1]}' -> 'a'""", [1]),
    ],
)
def test_computed_values_arrive_whole(db: Connection, sql: str, expected: object, binary: bool) -> None:
    assert value(db, f"SELECT {sql}", binary=binary) == expected


@pytest.mark.parametrize("mark", ["%t", "%b"])
def test_parameters_of_each_type_find_their_row(db: Connection, mark: str) -> None:
    columns = ["ts", "country", "quantity", "customer", "price", "weight", "paid", "due"]
    tests = " AND ".join(f"{column} = {mark}" for column in columns)
    elsewhere = FIRST.astimezone(timezone(timedelta(hours=-7)))
    assert db.execute(f"SELECT * FROM sales WHERE {tests}", (elsewhere, *SALE[1:])).fetchall() == [SALE]
    count = "SELECT count(*) FROM sales WHERE "
    assert value(db, count + f"price = {mark}", Decimal("19.991")) == 0
    assert value(db, count + f"price = {mark}", "19.991") == 0
    assert value(db, count + f"country = {mark}", None) == 0
    assert value(db, count + f"country = {mark}", "FR' OR true --") == 0
    assert value(db, count + f"country = ANY({mark})", ["FR", "a,b"]) == 2
    assert value(db, count + f"quantity = ANY({mark})", [1, 7]) == 1
    assert value(db, f"SELECT count(DISTINCT date_trunc({mark}, ts)) FROM sales", "hour") == 2
    assert value(db, f"SELECT country FROM sales ORDER BY ts LIMIT {mark} OFFSET {mark}", 1, 1) == "DE"
    for sent in [Decimal("-1234567890123456789012345678901.2345"), timedelta(1, 3661, 5), b"\0\xff", "é"]:
        assert value(db, f"SELECT {mark}", sent) == sent


def test_a_value_that_does_not_fit_is_refused(db: Connection) -> None:
    for sent in ["many", "1.5"]:
        with pytest.raises(errors.InvalidParameterValue, match=r"\$1"):
            db.execute("SELECT * FROM sales WHERE quantity = %s", [sent])
    with pytest.raises(errors.InvalidParameterValue):
        db.execute("SELECT %b", [Decimal("NaN")])
    with pytest.raises(errors.ProgrammingError, match="out of range"):
        db.execute("SELECT to_timestamp_micros(9000000000000000000)")


def test_a_prepared_statement_reads_a_fresh_snapshot_each_time(db: Connection) -> None:
    define("CREATE STREAM counted (k TEXT, v BIGINT)")
    define("CREATE MATERIALIZED VIEW totals AS SELECT k, sum(v) AS total FROM counted GROUP BY k")
    sql = "SELECT total FROM totals WHERE k = %s"
    with db.transaction():
        for total in range(1, 4):
            post("/v1/streams/counted/events", {"k": "a", "v": 1})
            assert db.execute(sql, ["a"], prepare=True).fetchall() == [(total,)]
    define("CREATE OR REPLACE MATERIALIZED VIEW totals AS SELECT k, max(k) AS total FROM counted GROUP BY k")
    with pytest.raises(errors.FeatureNotSupported, match="prepare it again"):
        db.execute(sql, ["a"], prepare=True)
    db.execute("DEALLOCATE ALL")
    assert value(db, sql, "a") == "a"


def test_a_statement_is_described_without_running(db: Connection) -> None:
    sql = f"SELECT sum(price), max(ts) FROM sales, {ENDLESS} WHERE ts > $1 AND value > $2::INT LIMIT $3"
    db.pgconn.prepare(b"described", sql.encode())
    described = db.pgconn.describe_prepared(b"described")
    names = {info.oid: info.name for info in db.adapters.types}
    assert [names[described.param_type(i)] for i in range(3)] == ["timestamptz", "int4", "int8"]
    assert [names[described.ftype(i)] for i in range(2)] == ["numeric", "timestamptz"]


def test_a_working_query_is_cancelled(db: Connection) -> None:
    with ThreadPoolExecutor() as pool:
        query = pool.submit(db.execute, f"SELECT max(value % 7) FROM {ENDLESS}")
        # A request that comes before the query finds nothing to cancel.
        while wait([query], timeout=0.05).not_done:
            db.cancel_safe()
    assert isinstance(query.exception(), errors.QueryCanceled)
    db.cancel_safe()
    assert value(db, "SELECT 1") == 1


def test_rows_stream_and_can_be_cancelled_midway(db: Connection) -> None:
    rows = db.cursor().stream(f"SELECT * FROM {ENDLESS}")
    assert next(rows) == (1,)
    db.cancel_safe()
    with pytest.raises(errors.QueryCanceled):
        list(rows)


def test_an_error_after_the_first_rows_is_an_error(db: Connection) -> None:
    with pytest.raises(errors.ProgrammingError, match="division by zero"):
        db.execute("SELECT 1 / (100000 - value) FROM generate_series(1, 100000)")


def test_statement_timeout_is_honoured() -> None:
    db = psycopg.connect(options="-c statement_timeout=50ms", autocommit=True)
    with db, pytest.raises(errors.QueryCanceled, match="statement timeout"):
        db.execute(f"SELECT max(value % 7) FROM {ENDLESS}")


def test_settings_belong_to_one_connection_and_follow_transactions(db: Connection) -> None:
    db.execute("SET application_name = 'mine'")
    assert db.info.parameter_status("application_name") == "mine"
    with psycopg.connect() as other:
        assert value(other, "SHOW application_name") == ""
    db.execute("BEGIN; SET application_name = undone; ROLLBACK")
    with db.transaction():
        db.execute("SET LOCAL application_name TO 'brief'")
        assert value(db, "SELECT current_setting(%s)", "application_name") == "brief"
    assert value(db, "SELECT setting FROM pg_settings WHERE name = 'application_name'") == "mine"
    db.execute("DISCARD ALL")
    assert value(db, "SHOW application_name") == ""


@pytest.mark.parametrize(
    ("sql", "code"),
    [
        ("SET TIME ZONE 'Middle/Earth'", "0A000"),
        ("SET DateStyle = 'German'", "0A000"),
        ("SET search_path TO elsewhere", "0A000"),
        ("BEGIN ISOLATION LEVEL REPEATABLE READ", "0A000"),
        ("SET datafusion.execution.batch_size = 1", "42704"),
        ("SHOW nothing", "42704"),
        ("DEALLOCATE nothing", "26000"),
        ("CREATE EXTERNAL TABLE pg_catalog.t STORED AS CSV LOCATION 'stdout'", "42000"),
        ("COPY (SELECT * FROM pg_class) TO 'copied.csv'", "42000"),
        ("SELECT * INTO t FROM pg_class", "42000"),
        ("SELECT * FROM pg_class, 'stdout'", "42000"),
        ("SELECT count(*) FROM pg_class, sales", "42000"),
        ("SELECT nothing FROM sales", "42000"),
        ("SELEKT", "42000"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_code(db: Connection, sql: str, code: str) -> None:
    with pytest.raises(psycopg.Error) as refusal:
        db.execute(sql)
    assert refusal.value.sqlstate == code
    assert value(db, "SELECT count(*) FROM sales") == 3


def test_an_error_fails_the_transaction_up_to_its_savepoint(db: Connection) -> None:
    with db.transaction():
        with pytest.raises(errors.ProgrammingError), db.transaction():
            db.execute("SELECT nothing")
        assert value(db, "SELECT 1") == 1
        with pytest.raises(errors.ProgrammingError):
            db.execute("SELECT nothing")
        with pytest.raises(errors.InFailedSqlTransaction):
            db.execute("SELECT 1")
    assert value(db, "SELECT 1") == 1


def test_statements_run_in_scripts_and_pipelines(db: Connection) -> None:
    script = db.execute("SELECT ';'; SET timezone = 'UTC'; SELECT 2")
    assert [result.statusmessage for result in script.results()] == ["SELECT 1", "SET", "SELECT 1"]
    with db.pipeline():
        cursors = [db.execute("SELECT %s + 1", [number]) for number in range(20)]
    assert [cursor.fetchall() for cursor in cursors] == [[(number + 1,)] for number in range(20)]


def test_the_catalog_follows_definitions(db: Connection) -> None:
    sql = "SELECT column_name, data_type FROM information_schema.columns WHERE table_name = %s"
    define('CREATE STREAM "Odd-Name" (k TEXT)')
    assert db.execute(sql, ["Odd-Name"]).fetchall() == [("k", "text")]
    names = """SELECT attname, attrelid::regclass::text, atttypid::regtype::text
        FROM pg_attribute WHERE attrelid = '"Odd-Name"'::regclass"""
    assert db.execute(names).fetchall() == [("k", '"Odd-Name"', "text")]
    assert value(db, "SELECT count(*) FROM pg_index") == 0
    assert value(db, "SELECT has_table_privilege('sales', 'INSERT')") is False
    define('DROP STREAM "Odd-Name"')
    assert db.execute(sql, ["Odd-Name"]).fetchall() == []


@pytest.mark.parametrize(("zone", "shown"), [("'Europe/Paris'", "11:15:00.25+01"), ("-7", "03:15:00.25-07")])
def test_a_session_has_its_own_time_zone(db: Connection, zone: str, shown: str) -> None:
    db.execute(f"SET TIME ZONE {zone}")
    assert value(db, "SELECT min(ts)::TEXT FROM sales") == f"2024-03-01 {shown}"
    assert value(db, "SELECT min(ts) FROM sales") == FIRST
