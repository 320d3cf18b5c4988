"""`oodlab serve`, through real connections on loopback."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import numpy as np
import pytest
from conftest import ROOT
from prometheus_client.parser import text_string_to_metric_families
from test_guard_inputs import RGB, build_guard, compute_scores, encode_with_pillow

from benchmarks.server_clients import (
    connect_to_server,
    count_wrong_replies,
    create_soak_bodies,
    fetch_text,
    post_bodies,
    post_concurrently,
)
from oodlab import Guard, Verdict
from oodlab.cli.server.app import create_app, create_server
from oodlab.cli.server.limits import ServerLimits
from oodlab.cli.server.listener import open_listener
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.scorer import Scorer

FILES = [encode_with_pillow(image) for image in RGB]
BLACK_FILE = encode_with_pillow(np.zeros_like(RGB[0]))


@pytest.fixture
def guard():
    return build_guard()


@pytest.fixture
def start_server(guard):
    """Return a function that serves `guard` on a thread, and returns the port."""
    with ExitStack() as stack:

        def start_with_limits(**limits):
            listener = stack.enter_context(open_listener("127.0.0.1", 0))
            server = create_server(create_app(guard, ServerLimits(**limits)))
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return listener.getsockname()[1]

        yield start_with_limits


class ControlledScorer:
    """Records batch sizes, blocks while `is_running` is clear, and fails on a black image."""

    def __init__(self, monkeypatch):
        self.batch_sizes, self.is_running, score = [], threading.Event(), Scorer.score_evidence

        def score_batch(scorer, evidence):
            self.batch_sizes.append(len(evidence.pixels))
            assert self.is_running.wait(60)
            if not evidence.pixels.flatten(1).any(1).all():
                raise RuntimeError("black image")
            return score(scorer, evidence)

        monkeypatch.setattr(Scorer, "score_evidence", score_batch)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def get_health(port):
    return json.loads(fetch_text(port, "/health"))


def get_samples(port, name):
    families = text_string_to_metric_families(fetch_text(port, "/metrics"))
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return {tuple(value for _, value in sorted(sample.labels.items())): sample.value for sample in samples}


def post_file(port, body):
    return post_bodies(port, [body])[0]


def begin_upload(port, content, declared_length):
    connection = connect_to_server(port)
    connection.request("POST", "/predict", content, {"Content-Length": str(declared_length)})
    return connection


def test_concurrent_verdicts_equal_predict(guard, start_server):
    port, bodies = start_server(), create_soak_bodies(300, seed=0)
    replies = post_concurrently(port, bodies)
    assert count_wrong_replies(guard, bodies, replies) == 0
    assert count_wrong_replies(guard, bodies[1:3], replies[2:0:-1]) == 2
    assert get_samples(port, "oodlab_requests_total") == {("200",): 270, ("422",): 30}
    assert get_samples(port, "oodlab_queue_length") == {(): 0}


def test_raw_chunked_and_form_bodies(guard, start_server):
    port = start_server()
    replies = post_bodies(port, [FILES[0]], {"Content-Type": "application/x-www-form-urlencoded"})  # curl's default
    replies += post_bodies(port, [iter([FILES[0][:50], FILES[0][50:]])])
    assert count_wrong_replies(guard, FILES[:1] * 2, replies) == 0
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        for field in ("file", "image"):
            response = client.post("/predict", files={field: ("a.png", FILES[0])}, data={"camera": "1"})
            assert response.json() == replies[0].content
        assert "camera RAW" in client.post("/predict", files={"file": ("a.dng", FILES[0])}).json()["reason"]
        for files in ({"a": FILES[0], "b": FILES[1]}, {"file": (None, "a.png")}):
            assert client.post("/predict", files=files).status_code == 400
    for content_type in ("multipart/form-data", "multipart/form-data; boundary=x"):
        assert post_bodies(port, FILES[:1], {"Content-Type": content_type})[0].status == 400


def test_path_in_a_request_is_not_read(start_server, tmp_path):
    (path := tmp_path / "image.png").write_bytes(FILES[0])
    port = start_server()
    assert post_file(port, bytes(path)).content["verdict"] == "unreadable"
    response = httpx.post(f"http://127.0.0.1:{port}/predict", files={"file": (str(path), b"")}, trust_env=False)
    assert (response.json()["reason"], response.json()["path"]) == ("empty file", None)


def test_body_and_pixel_limits(start_server):
    port = start_server(max_body_mb=0.1, max_megapixels=0.01)
    with closing(begin_upload(port, b"", 100_001)) as connection:
        assert connection.getresponse().status == 413
    large_image = np.zeros((200, 200), np.uint8)
    large_files = [encode_with_pillow(large_image, format) for format in ("PNG", "TIFF", "JPEG")]
    bodies = [bytes(100_000), bytes(5_000_000), iter([bytes(60_000)] * 2), *large_files, FILES[0]]
    replies = post_bodies(port, bodies)
    assert [reply.status for reply in replies] == [422, 413, 413, 422, 422, 200, 200]  # a JPEG decodes at 1/8 scale
    assert replies[3].content["reason"] == replies[4].content["reason"] == "is over the limit of 0.01 megapixels"


def test_stalled_upload_times_out(start_server):
    port = start_server(upload_timeout=0.2)
    with closing(begin_upload(port, b"a", 2)) as connection:
        assert connection.getresponse().status == 408


def test_stalled_uploads_fill_neither_memory_nor_the_queue(start_server):
    port = start_server(max_body_mb=0.01, max_queue=1)
    connections = [begin_upload(port, bytes(9999), 10_000) for _ in range(7)]
    wait_until(lambda: get_samples(port, "oodlab_requests_total") == {("503",): 1})
    assert [post_file(port, body).status for body in (bytes(10_000), FILES[0])] == [503, 200]
    for connection in connections:
        connection.close()
    wait_until(lambda: get_samples(port, "oodlab_requests_total").get(("499",)) == 6)
    assert post_file(port, bytes(10_000)).status == 422


def test_full_queue_disconnect_and_failed_batch_affect_no_other_request(guard, start_server, monkeypatch):
    port, scorer = start_server(max_queue=6), ControlledScorer(monkeypatch)
    with ThreadPoolExecutor(6) as pool:
        scored_connection = begin_upload(port, FILES[0], len(FILES[0]))
        wait_until(lambda: scorer.batch_sizes == [1])
        queued_connection = begin_upload(port, FILES[0], len(FILES[0]))
        futures = [pool.submit(post_file, port, body) for body in (*FILES[1:4], BLACK_FILE)]
        wait_until(lambda: get_health(port)["queue_length"] == 6)
        assert post_file(port, FILES[0]).status == 503
        scored_connection.close()
        queued_connection.close()
        wait_until(lambda: get_health(port)["queue_length"] == 4)
        scorer.is_running.set()
        *replies, failed_reply = (future.result() for future in futures)
    assert scorer.batch_sizes[:2] == [1, 4]
    assert (failed_reply.status, failed_reply.content) == (500, {"detail": "Cannot score the image: black image"})
    assert count_wrong_replies(guard, FILES[1:4], replies) == 0


def test_drift_is_reported_in_health_metrics_and_log(guard, start_server, caplog):
    images = np.random.default_rng(0).integers(256, size=(1000, 8, 8, 3), dtype=np.uint8)
    scores = np.array(compute_scores(guard, images))
    guard.calibration = Calibration.fit(scores[:200], 0.95)
    port = start_server()
    for stream, is_drift in ((images[200:250], False), (images[scores < np.quantile(scores, 0.04)], True)):
        post_bodies(port, map(encode_with_pillow, stream))
        assert (get_health(port)["drift"], get_health(port)["status"]) == (is_drift, "ok")
        assert get_samples(port, "oodlab_drift") == get_samples(port, "oodlab_drift_alarms_total") == {(): is_drift}
        assert caplog.text.count("Drift: recent images") == is_drift


@pytest.mark.parametrize("name", ['a"} 1\noodlab_drift{b="\\n', "a\rb<i>é", "caf\udce9"])
def test_class_names_stay_text(guard, start_server, name):
    guard.classifier.classes, port = [name] * 4, start_server()
    verdict = post_file(port, FILES[0]).content
    assert verdict["label"] == name
    assert get_samples(port, "oodlab_verdicts_total") == {(name.replace("\udce9", r"\udce9"), verdict["verdict"]): 1}
    assert get_samples(port, "oodlab_drift") == {(): 0}


def test_schema_describes_the_verdict_and_no_page_is_served(start_server):
    schema = json.loads(fetch_text(port := start_server(), "/openapi.json"))
    assert set(schema["paths"]) == {"/predict", "/health", "/metrics"}
    assert tuple(schema["components"]["schemas"]["Verdict"]["properties"]) == Verdict._fields
    assert fetch_text(port, "/docs") == fetch_text(port, "/redoc") == '{"detail":"Not Found"}'


def test_invalid_options_are_refused_before_the_guard_loads(run_failing_command):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in run_failing_command("serve", "missing", "--port", port)
    for option in ("--port=65536", "--max-queue=0", "--upload-timeout=nan", "--host=", "--false-alarm-rate=1"):
        assert option.split("=")[0] in run_failing_command("serve", "missing", "--port=0", option)


def test_sigterm_finishes_requests_in_flight():
    guard_directory = ROOT / "tests" / "stored" / "format_1"
    command = [sys.executable, "-c", "from oodlab.cli.main import main; main()", "serve", guard_directory, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ExitStack() as stack:
        stack.callback(process.kill)
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)", process.stderr.readline())[1])
        uploads = [stack.enter_context(closing(begin_upload(port, body[:50], len(body)))) for body in FILES]
        (idle_connection := stack.enter_context(closing(connect_to_server(port)))).request("GET", "/health")
        idle_connection.getresponse().read()
        process.send_signal(signal.SIGTERM)
        assert idle_connection.sock.recv(1) == b""  # the shutdown has begun
        for connection, body in zip(uploads, FILES, strict=True):
            connection.send(body[50:])
        scores = [json.load(connection.getresponse())["score"] for connection in uploads]
        assert scores == pytest.approx(compute_scores(Guard.load(guard_directory), FILES), abs=1e-4)
        assert (process.wait(60), process.stderr.read()) == (0, "")
