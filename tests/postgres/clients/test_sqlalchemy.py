"""SQLAlchemy's reflection, which is how Superset browses, over both of its usual drivers."""

from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa


@pytest.fixture(params=["psycopg", "psycopg2"])
def engine(request: pytest.FixtureRequest) -> Iterator[sa.Engine]:
    engine = sa.create_engine(f"postgresql+{request.param}://")
    yield engine
    engine.dispose()


def test_the_inspector_lists_and_describes(engine: sa.Engine) -> None:
    inspector = sa.inspect(engine)
    assert inspector.get_schema_names() == ["information_schema", "public", "system"]
    assert inspector.get_table_names() == ["sales"]
    assert inspector.get_table_names("system") == ["rejects"]
    assert inspector.get_view_names() == ["hourly"]
    assert "date_trunc('hour', ts)" in inspector.get_view_definition("hourly")
    assert not inspector.has_table("nothing")
    columns = inspector.get_columns("sales")
    assert [(c["name"], c["type"].compile(engine.dialect), c["nullable"]) for c in columns] == [
        ("ts", "TIMESTAMP WITH TIME ZONE", False),
        ("country", "TEXT", True),
        ("quantity", "INTEGER", True),
        ("customer", "BIGINT", True),
        ("price", "NUMERIC(10, 2)", True),
        ("weight", "DOUBLE PRECISION", True),
        ("paid", "BOOLEAN", True),
        ("due", "DATE", True),
    ]


def test_reflected_tables_can_be_queried(engine: sa.Engine) -> None:
    metadata = sa.MetaData()
    metadata.reflect(engine, views=True)
    assert sorted(metadata.tables) == ["hourly", "sales"]
    hourly = metadata.tables["hourly"].c
    query = (
        sa.select(hourly.country, sa.func.sum(hourly.revenue).label("revenue"))
        .where(hourly.hour >= datetime(2024, 3, 1, tzinfo=UTC), hourly.country.in_(["FR", "DE"]))
        .group_by(hourly.country)
        .order_by(sa.desc("revenue"))
        .limit(1)
    )
    with engine.connect() as connection:
        assert [tuple(row) for row in connection.execute(query)] == [("FR", Decimal("20.00"))]


def test_a_chart_query_in_the_style_of_superset_is_answered(engine: sa.Engine) -> None:
    sql = """SELECT DATE_TRUNC('day', ts) AS ts, COUNT(*) AS "COUNT(*)" FROM public.sales
        WHERE ts >= TO_TIMESTAMP('2024-03-01 10:30:00.000000', 'YYYY-MM-DD HH24:MI:SS.US')
        AND ts < TO_DATE('2024-03-02', 'YYYY-MM-DD')
        GROUP BY DATE_TRUNC('day', ts) ORDER BY "COUNT(*)" DESC LIMIT 10000"""
    with engine.connect() as connection:
        connection.exec_driver_sql('SET search_path = "public"')
        rows = connection.exec_driver_sql(sql).all()
    assert [tuple(row) for row in rows] == [(datetime(2024, 3, 1, tzinfo=UTC), 2)]
