"""Dovetail with its default settings on a fresh folder, driven over HTTP. $DOVETAIL names the binary."""

import http.client
import json
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow

NDJSON = "application/x-ndjson"
ARROW = "application/vnd.apache.arrow.stream"
PARQUET = "application/vnd.apache.parquet"


class Refused(Exception):
    """An error reply, with its message."""


class Server:
    def __init__(self, process_id: int, address: str) -> None:
        self.process_id, self.address = process_id, address
        self.connections = threading.local()

    def call(self, path: str, body: bytes, kind: str) -> Any:
        """Each thread keeps a connection for as long as it is busy."""
        connection, used = getattr(self.connections, "open", (None, 0.0))
        if connection is None or time.monotonic() - used > 1:
            connection = http.client.HTTPConnection(self.address, timeout=600)
        connection.request("POST", path, body, {"Content-Type": kind})
        response = connection.getresponse()
        reply = json.loads(response.read())
        if response.status >= 400:
            raise Refused(reply["error"]["message"])
        self.connections.open = connection, time.monotonic()
        return reply

    def sql(self, sql: str) -> Any:
        return self.call("/v1/sql", json.dumps({"sql": sql}).encode(), "application/json")["rows"]

    def view(self, name: str, query: str) -> None:
        self.sql(f"CREATE MATERIALIZED VIEW {name} AS {query}")

    def post(self, stream: str, body: bytes, kind: str = NDJSON) -> None:
        self.call(f"/v1/streams/{stream}/events", body, kind)

    def post_rows(self, stream: str, rows: duckdb.DuckDBPyRelation) -> None:
        table, sink = pyarrow.table(rows), pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        self.post(stream, sink.getvalue().to_pybytes(), ARROW)

    def load(self, stream: str, parquet: Path) -> None:
        landed(self.call(f"/v1/streams/{stream}/loads?wait=true", parquet.read_bytes(), PARQUET))

    def batch(self) -> None:
        landed(self.call("/v1/batch-runs", b'{"wait": true}', "application/json"))

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.process_id}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


def landed(job: dict[str, Any]) -> None:
    if job["state"] != "landed":
        raise Refused(f"a job did not land: {job}")


@contextmanager
def serving() -> Iterator[Server]:
    binary = os.environ.get("DOVETAIL", Path(__file__).resolve().parents[2] / "target/release/dovetail")
    with tempfile.TemporaryDirectory() as folder:
        # A schedule that keeps the nightly run out of a measurement.
        flags = ["--listen", "127.0.0.1:0", "--data", folder, "--batch-schedule", "0 0 1 1 *"]
        environment = {"DOVETAIL_LOG": "error", **os.environ}
        with subprocess.Popen(
            [binary, "serve", *flags], stdout=subprocess.PIPE, text=True, env=environment
        ) as process:
            try:
                line = process.stdout.readline() if process.stdout else ""
                if "listening on http://" not in line:
                    raise RuntimeError(f"{binary} did not start")
                yield Server(process.pid, line.split("http://")[1].strip())
            finally:
                process.kill()
