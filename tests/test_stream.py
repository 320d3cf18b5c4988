"""`Guard.stream` never waits for a later frame, and batches the images that are already available."""

from collections import deque

import pytest
from test_guard_inputs import RGB, build_guard, compute_scores, encode_with_pillow

from oodlab.scoring.scorer import Scorer


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, score = [], Scorer.score_evidence
    monkeypatch.setattr(
        Scorer, "score_evidence", lambda self, batch: (sizes.append(len(batch.logits)), score(self, batch))[1]
    )
    return sizes


@pytest.mark.parametrize("form", ["array", "bytes", "path", "nested"])
def test_each_verdict_precedes_the_next_frame(form, tmp_path):
    guard, events = build_guard(), []

    def generate_frames():
        buffer, path = RGB[0].copy(), tmp_path / "frame.png"
        for frame in RGB:
            buffer[:] = frame
            path.write_bytes(encode_with_pillow(frame))
            events.append("frame")
            yield {"bytes": path.read_bytes(), "path": path}.get(form, buffer)

    for verdict in guard.stream([generate_frames()] if form == "nested" else generate_frames()):
        events.append(verdict.score)
    assert events[::2] == ["frame"] * len(RGB)
    assert events[1::2] == pytest.approx(compute_scores(guard, RGB), abs=1e-5)


def test_available_images_are_batched(batch_sizes, tmp_path):
    guard = build_guard()
    for index, image in enumerate(RGB):
        (tmp_path / f"{index}.png").write_bytes(encode_with_pillow(image))
    for images in (tmp_path, sorted(tmp_path.iterdir()), RGB, deque(RGB), iter([RGB, tmp_path])):
        list(guard.stream(images))
    guard.predict(iter(RGB))
    assert batch_sizes == [5] * 7


def test_images_before_an_iterator_do_not_wait_for_it(batch_sizes):
    frames = iter(RGB[2:])
    next(build_guard().stream([RGB[0], RGB[1], frames]))
    assert batch_sizes == [2] and len(list(frames)) == 3
