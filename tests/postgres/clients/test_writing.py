"""Writes, transactions and cursors, through psycopg."""

from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import psycopg
import pytest
from psycopg import errors

from conftest import Connection


@pytest.fixture(autouse=True)
def stream(db: Connection) -> Iterator[None]:
    db.execute("CREATE STREAM e (k TEXT, v DECIMAL(10, 2), ts TIMESTAMP)")
    yield
    db.execute("DROP STREAM e CASCADE")


def keys() -> list[Any]:
    with psycopg.connect() as other:
        return [k for (k,) in other.execute("SELECT k FROM e ORDER BY k")]


def test_a_transactions_rows_appear_together_at_its_commit(db: Connection) -> None:
    with db.transaction(), db.cursor() as cursor:
        cursor.executemany("INSERT INTO e (k, v) VALUES (%s, %s)", [("a", Decimal("1.5")), ("b", None)])
        with cursor.copy("COPY e (k) FROM STDIN") as copy:
            copy.write_row(("c",))
        with db.transaction(force_rollback=True):
            cursor.execute("INSERT INTO e VALUES ('undone')")
        assert cursor.execute("INSERT INTO e SELECT DISTINCT country FROM sales").rowcount == 2
        assert keys() == []
    assert keys() == ["DE", "FR", "a", "b", "c"]


def test_an_error_or_a_lost_client_stores_nothing(db: Connection) -> None:
    with pytest.raises(errors.ProgrammingError, match='column "v"'):
        db.cursor().executemany("INSERT INTO e VALUES ('a', %s::text)", [("1",), ("x",)])
    with pytest.raises(errors.ProgrammingError):
        db.execute("INSERT INTO e VALUES ('a'); SELECT 1 / 0")
    with (
        pytest.raises(errors.BadCopyFileFormat, match="row 2"),
        db.cursor().copy("COPY e (k) FROM STDIN") as copy,
    ):
        copy.write("a\nb\tc\n")
    with pytest.raises(ZeroDivisionError), db.cursor().copy("COPY e (k) FROM STDIN") as copy:
        copy.write("a\n")
        raise ZeroDivisionError
    leaving = psycopg.connect()
    leaving.execute("INSERT INTO e VALUES ('a')")
    leaving.close()
    assert keys() == []


@pytest.mark.parametrize("second", ["INSERT INTO sales (ts) VALUES (now())", "DELETE FROM e"])
def test_what_could_not_be_one_step_with_the_rows_is_refused(db: Connection, second: str) -> None:
    with pytest.raises(psycopg.Error, match=r"(?i)commit"), db.transaction():
        db.execute("INSERT INTO e VALUES ('a')")
        db.execute(second.encode())
    assert keys() == []


def test_a_rollback_says_what_it_has_not_undone(db: Connection) -> None:
    db.execute("BEGIN")
    db.execute("CREATE MATERIALIZED VIEW n AS SELECT count(*) FROM e")
    db.execute("INSERT INTO e VALUES ('a')")
    with pytest.raises(errors.InvalidTransactionState, match="stay: CREATE MATERIALIZED VIEW"):
        db.execute("ROLLBACK")
    assert db.execute("SELECT * FROM n").fetchall() == [(0,)]


def test_a_transaction_that_only_reads_cannot_write(db: Connection) -> None:
    db.read_only = True
    with pytest.raises(errors.ReadOnlySqlTransaction), db.transaction():
        db.execute("DROP STREAM e")


def test_a_time_with_no_zone_is_in_the_sessions(db: Connection) -> None:
    db.execute("SET TIME ZONE 'Asia/Tokyo'")
    db.execute("INSERT INTO e (ts) VALUES ('2026-03-10 21:00')")
    db.execute("INSERT INTO e (ts) VALUES (%s)", [datetime(2026, 3, 10, 21)])
    with db.cursor().copy("COPY e (ts) FROM STDIN") as copy:
        copy.write("2026-03-10 21:00\n")
    assert db.execute("SELECT ts FROM e").fetchall() == [(datetime(2026, 3, 10, 12, tzinfo=UTC),)] * 3


@pytest.mark.parametrize("binary", [False, True])
def test_a_cursor_keeps_its_snapshot_and_its_place(db: Connection, binary: bool) -> None:
    db.execute("INSERT INTO e (v) SELECT * FROM generate_series(1, 20000)")
    with db.cursor("rows", binary=binary, withhold=True) as cursor:
        cursor.execute("SELECT v::int FROM e WHERE v > %s ORDER BY 1", [10])
        db.execute("INSERT INTO e (v) VALUES (12)")
        assert cursor.fetchmany(3) == [(11,), (12,), (13,)]
        cursor.scroll(10000)
        assert [v for (v,) in cursor] == list(range(10014, 20001))
        with pytest.raises(errors.FeatureNotSupported):
            cursor.scroll(-1)
    with pytest.raises(errors.InvalidCursorName):
        db.execute("FETCH rows")
