"""Drivers and data frames, each with its default settings."""

import asyncio
import os
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import asyncpg
import pandas
import polars
import pytest
import sqlalchemy
from adbc_driver_postgresql import dbapi

from conftest import Connection, define

URL = f"postgresql://anyone@127.0.0.1:{os.environ['PGPORT']}/dovetail"
FIRST = "SELECT ts, country, quantity, customer, price, weight, paid, due FROM sales ORDER BY ts LIMIT 1"
TIME = datetime(2024, 3, 1, 10, 15, 0, 250000, UTC)
ROW = (TIME, "FR", 2, 9_000_000_000, Decimal("19.99"), 0.5, True, date(2024, 4, 1))


def test_an_asyncpg_pool_takes_arrays_and_writes() -> None:
    define("CREATE STREAM sent (ts TIMESTAMP, n INT, price DECIMAL(10, 2))")
    arrays: dict[str, Any] = {
        "country": "FR",
        "quantity": 2,
        "customer": ROW[3],
        "price": ROW[4],
        "ts": TIME,
        "due": ROW[7],
    }

    async def work() -> None:
        async with asyncpg.create_pool(URL, min_size=1, max_size=1) as pool:
            assert tuple(await pool.fetchrow(FIRST)) == ROW
            for column, value in arrays.items():
                assert (
                    await pool.fetchval(f"SELECT min(ts) FROM sales WHERE {column} = ANY($1)", [value])
                    == TIME
                )
            priced = "SELECT count(*) FROM sales WHERE price = ANY($1)"
            assert await pool.fetchval(priced, [Decimal("19.991"), None, Decimal(-1000)]) == 0
            await pool.executemany("INSERT INTO sent VALUES ($1, $2, $3)", [(TIME, 1, ROW[4])] * 2)
            await pool.copy_records_to_table("sent", records=[(TIME, 1, ROW[4])])
            assert tuple(await pool.fetchrow("SELECT max(ts), sum(n), sum(price) FROM sent")) == (
                TIME,
                3,
                ROW[4] * 3,
            )

    asyncio.run(work())


def test_adbc_reads_arrow() -> None:
    with dbapi.connect(URL) as client, client.cursor() as cursor:
        cursor.execute(FIRST)
        (row,) = cursor.fetch_arrow_table().to_pylist()
    assert tuple((row | {"price": Decimal(row["price"])}).values()) == ROW


def test_polars_reads_a_uri() -> None:
    assert polars.read_database_uri(FIRST, URL).row(0) == ROW


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_pandas_appends_to_a_stream_and_streams_results(driver: str) -> None:
    define(f"CREATE STREAM {driver} (ts TIMESTAMP, name TEXT, n BIGINT, weight DOUBLE)")
    frame = pandas.DataFrame({"ts": TIME, "name": ["a", None, "it's"] * 500, "n": range(1500), "weight": 0.1})
    engine = sqlalchemy.create_engine(URL.replace("postgresql", f"postgresql+{driver}"))
    frame.to_sql(driver, engine, if_exists="append", index=False)
    with engine.connect().execution_options(stream_results=True) as connection:
        chunks = list(pandas.read_sql(f"SELECT * FROM {driver} ORDER BY n", connection, chunksize=400))
    engine.dispose()
    assert len(chunks) == 4
    pandas.testing.assert_frame_equal(pandas.concat(chunks, ignore_index=True), frame, check_dtype=False)


def test_types_join_to_their_functions_as_npgsql_asks_at_its_start(db: Connection) -> None:
    types = db.execute("""
        SELECT ns.nspname, t.oid, t.typname, t.typtype, t.typnotnull, t.elemtypoid
        FROM (
            SELECT typ.oid, typ.typnamespace, typ.typname, typ.typtype, typ.typrelid, typ.typnotnull, typ.relkind,
                elemtyp.oid AS elemtypoid, elemtyp.typname AS elemtypname, elemcls.relkind AS elemrelkind,
                CASE WHEN elemproc.proname = 'array_recv' THEN 'a' ELSE elemtyp.typtype END AS elemtyptype
            FROM (
                SELECT typ.oid, typnamespace, typname, typrelid, typnotnull, relkind, typelem AS elemoid,
                    CASE WHEN proc.proname = 'array_recv' THEN 'a' ELSE typ.typtype END AS typtype,
                    CASE WHEN proc.proname = 'array_recv' THEN typ.typelem
                        WHEN typ.typtype = 'r' THEN rngsubtype
                        WHEN typ.typtype = 'm' THEN (SELECT rngtypid FROM pg_range WHERE rngmultitypid = typ.oid)
                        WHEN typ.typtype = 'd' THEN typ.typbasetype END AS elemtypoid
                FROM pg_type AS typ
                LEFT JOIN pg_class AS cls ON (cls.oid = typ.typrelid)
                LEFT JOIN pg_proc AS proc ON proc.oid = typ.typreceive
                LEFT JOIN pg_range ON (pg_range.rngtypid = typ.oid)
            ) AS typ
            LEFT JOIN pg_type AS elemtyp ON elemtyp.oid = elemtypoid
            LEFT JOIN pg_class AS elemcls ON (elemcls.oid = elemtyp.typrelid)
            LEFT JOIN pg_proc AS elemproc ON elemproc.oid = elemtyp.typreceive
        ) AS t
        JOIN pg_namespace AS ns ON (ns.oid = typnamespace)
        WHERE typtype IN ('b', 'r', 'm', 'e', 'd') OR (typtype = 'c' AND relkind = 'c')
            OR (typtype = 'a' AND (elemtyptype IN ('b', 'r', 'm', 'e', 'd') OR (elemtyptype = 'c' AND elemrelkind = 'c')))
        ORDER BY CASE WHEN typtype IN ('b', 'e', 'p') THEN 0 WHEN typtype = 'r' THEN 1 WHEN typtype = 'a' THEN 4 END
    """).fetchall()
    found = {name: (oid, kind, element) for _, oid, name, kind, _, element in types}
    assert (found["int8"], found["_int8"]) == ((20, "b", None), (1016, "a", 20))


@pytest.mark.parametrize(
    ("whole", "part", "step", "start"),
    [
        ("minute", "SECOND", 5, (15, 0)),
        ("minute", "SECOND", 30, (15, 0)),
        ("hour", "MINUTE", 10, (10, 0)),
        ("hour", "MINUTE", 30, (0, 0)),
    ],
)
def test_the_short_grains_of_superset(
    db: Connection, whole: str, part: str, step: int, start: tuple[int, int]
) -> None:
    grain = f"DATE_TRUNC('{whole}', ts) + INTERVAL '{step} {part}s' * FLOOR(EXTRACT({part} FROM ts) / {step})"
    rows = db.execute(
        f"SELECT {grain} AS ts, count(*) FROM public.sales GROUP BY {grain} ORDER BY 1".encode()
    )
    assert rows.fetchone() == (datetime(2024, 3, 1, 10, *start, tzinfo=UTC), 1)
