"""dbt with its Postgres adapter."""

import json
import os
import subprocess
import sys
from pathlib import Path

from conftest import Connection

MODELS = {
    "clean": "SELECT lower(country) AS country, quantity FROM public.sales",
    "totals": "{{ config(materialized='materialized_view') }} "
    "SELECT country, sum(quantity) AS total FROM {{ ref('clean') }} GROUP BY 1",
    "orders": "{{ config(materialized='materialized_view') }} SELECT count(*) AS orders FROM public.sales",
    "closed": "{{ config(materialized='table') }} SELECT * FROM {{ ref('totals') }}",
}


def test_models_are_built_twice_and_then_afresh(db: Connection, tmp_path: Path) -> None:
    output = {"type": "postgres", "host": "127.0.0.1", "port": int(os.environ["PGPORT"]), "schema": "public"}
    output |= {"user": "anyone", "password": "", "dbname": "dovetail", "threads": 2}
    (tmp_path / "profiles.yml").write_text(
        json.dumps({"shop": {"target": "dev", "outputs": {"dev": output}}})
    )
    (tmp_path / "dbt_project.yml").write_text(json.dumps({"name": "shop", "profile": "shop"}))
    (tmp_path / "models").mkdir()
    for name, sql in MODELS.items():
        (tmp_path / f"models/{name}.sql").write_text(sql)

    def run(*flags: str) -> object:
        command = [f"{sys.prefix}/dbt/bin/dbt", "--no-version-check", "run", "--profiles-dir", ".", *flags]
        done = subprocess.run(
            command, cwd=tmp_path, env={**os.environ, "DO_NOT_TRACK": "1"}, capture_output=True, check=False
        )
        assert done.returncode == 0, done.stdout.decode()
        return db.execute("SELECT oid FROM pg_class WHERE relname = 'orders'").fetchall()

    first = run()
    assert run() == first
    assert run("--full-refresh") != first
    db.execute("INSERT INTO sales (ts, country, quantity) VALUES (now(), 'DE', 4)")
    rows = db.execute(
        "SELECT t.total, c.total FROM totals t JOIN closed c USING (country) WHERE country = 'de'"
    )
    assert rows.fetchall() == [(5, 1)]
    assert sorted(name for name, *_ in db.execute("SHOW VIEWS")) == ["clean", "hourly", "orders", "totals"]
