"""Loopback clients for the server's benchmarks and tests."""

import http.client
import io
import json
import math
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from oodlab import Guard

CLIENT_COUNT = 8


class Reply(NamedTuple):
    status: int
    content: Any
    seconds: float


def connect_to_server(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port, timeout=120)


def fetch_text(port: int, path: str) -> str:
    with closing(connect_to_server(port)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def post_bodies(port: int, bodies: Iterable[Any], headers: dict[str, str] | None = None) -> list[Reply]:
    """Send one request at a time over one connection. A body that is an iterable is sent in chunked encoding."""
    replies = []
    with closing(connect_to_server(port)) as connection:
        for body in bodies:
            start = time.perf_counter()
            connection.request("POST", "/predict", body, headers or {})
            response = connection.getresponse()
            replies.append(Reply(response.status, json.load(response), time.perf_counter() - start))
    return replies


def post_concurrently(port: int, bodies: Sequence[bytes]) -> list[Reply]:
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        parts = list(pool.map(lambda index: post_bodies(port, bodies[index::CLIENT_COUNT]), range(CLIENT_COUNT)))
    return [parts[index % CLIENT_COUNT][index // CLIENT_COUNT] for index in range(len(bodies))]


def create_soak_bodies(count: int, seed: int) -> list[bytes]:
    """Return distinct PNG files, of which every tenth is empty, truncated, random bytes or text."""
    rng, bodies = np.random.default_rng(seed), []
    for index in range(count):
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(file := io.BytesIO(), "PNG")
        malformed_bodies = (b"", file.getvalue()[:1000], rng.bytes(3000), b'{"path": "image.png"}')
        bodies.append(file.getvalue() if index % 10 else malformed_bodies[index // 10 % len(malformed_bodies)])
    return bodies


def count_wrong_replies(guard: Guard, bodies: Sequence[bytes], replies: Sequence[Reply]) -> int:
    """Compare with `Guard.predict`, within the float32 rounding that depends on the batch size."""

    def is_equal(actual: Any, expected: Any) -> bool:
        return math.isclose(actual, expected, abs_tol=1e-5) if isinstance(expected, float) else actual == expected

    return sum(
        reply.status != (422 if verdict.verdict == "unreadable" else 200)
        or not all(is_equal(reply.content[name], value) for name, value in verdict._asdict().items())
        for verdict, reply in zip(guard.predict(list(bodies)), replies, strict=True)
    )
