"""Reaches the server that ../mod.rs has started and filled. libpq takes its address from the environment."""

import json
import os
import urllib.request
from collections.abc import Iterator
from typing import Any

import psycopg
import pytest

Connection = psycopg.Connection[tuple[Any, ...]]


@pytest.fixture
def db() -> Iterator[Connection]:
    with psycopg.connect(autocommit=True) as connection:
        yield connection


def post(path: str, body: object) -> None:
    request = urllib.request.Request(
        os.environ["SERVER_URL"] + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    urllib.request.urlopen(request).close()


def define(sql: str) -> None:
    post("/v1/sql", {"sql": sql})
