"""The review page, in Chromium."""

import csv
import io
import os
import shutil
from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from test_guard_inputs import RGB, build_guard

from oodlab import OodlabError, Verdict
from oodlab.data.io.thumbnails import encode_thumbnail
from oodlab.report import review_page
from oodlab.report.neighbor_thumbnails import NeighborThumbnails
from oodlab.runs.predict import run_predict
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.guard import Explanation
from oodlab.scoring.neighbor_index import NeighborIndex

HOSTILE_CLASSES = [
    "</script><script>document.title='x'</script>",
    "<img src=x onerror=alert(1)>",
    "<!--<script>",
    "&lt;",
]
HOSTILE_FILES = ["<img src=x onerror=alert(1)>.png", '=1+1,"a" b.png', "{{ 7*7 }}\n'.png", "é\u2028日本 &amp;.png"]
pytestmark = pytest.mark.xdist_group("review_page")


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        (pytest.fail if os.environ.get("OODLAB_REQUIRE_BROWSER") else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    """The test fails if the page logs an error, opens a dialog or makes a request."""
    problems = []
    with browser.new_context(offline=True) as context:

        def open_file(path):
            page = context.new_page()
            page.on("pageerror", problems.append)
            page.on("dialog", lambda dialog: (problems.append(dialog), dialog.dismiss()))
            page.on("console", lambda message: problems.append(message.text))
            page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
            page.goto(path.as_uri())
            return page

        yield open_file
    assert not problems


@pytest.fixture(scope="module")
def review(tmp_path_factory):
    """The path of a page, and its readable images' verdicts in ascending order of score. Two are unknown."""
    directory, guard = tmp_path_factory.mktemp("<b>review"), build_guard()
    for name, pixels in zip([*HOSTILE_FILES, "plain.png"], RGB, strict=True):
        Image.fromarray(pixels).save(directory / name)
    (directory / "empty.png").touch()
    guard.classifier.classes = HOSTILE_CLASSES
    guard.neighbor_index = NeighborIndex(torch.eye(192)[:3], HOSTILE_FILES[:3], HOSTILE_CLASSES[:3])
    scores = sorted(verdict.score for verdict in guard.predict(RGB))
    guard.calibration = replace(Calibration.fit(np.repeat(scores, 5), 0.9), threshold=np.mean(scores[1:3]))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_predict(guard, [directory.relative_to(directory)], directory / "review.html", None)
    verdicts = [verdict for verdict in guard.predict(directory) if verdict.label]
    return directory / "review.html", sorted(verdicts, key=lambda verdict: verdict.score)


def get_names(verdicts):
    return [verdict.path.rpartition("/")[2] for verdict in verdicts]


def get_shown_names(page):
    return page.locator(".card .name").all_text_contents()


def save_marks(page):
    with page.expect_download() as download:
        page.click("#save")
    content = download.value.path().read_bytes()
    assert content.startswith(b"\xef\xbb\xbfpath,mark\r\n")
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))[1:]


def test_page_is_sorted_and_names_stay_text(open_page, review):
    page, verdicts = open_page(review[0]), review[1]
    assert get_shown_names(page) == [*get_names(verdicts), "empty.png"]
    assert page.title() == f"Review of {review[0].parent} · oodlab"
    assert page.locator("#class-filter option").all_text_contents()[1:] == sorted({v.label for v in verdicts})
    details = page.text_content("#details")
    assert all(text in details for text in (verdicts[0].reason, *HOSTILE_FILES[:3], *HOSTILE_CLASSES[:3]))
    assert page.locator("img").count() == len(verdicts) + 1
    page.locator(".card").last.click()
    expect(page.locator("#details")).to_contain_text("empty file")


def test_filters(open_page, review):
    page, verdicts = open_page(review[0]), review[1]
    page.select_option("#verdict-filter", "unknown")
    assert get_shown_names(page) == get_names(verdicts[:2])
    page.select_option("#mark-filter", "unmarked")
    page.keyboard.press("o")
    assert get_shown_names(page) == get_names(verdicts[1:2])
    page.reload()
    page.select_option("#class-filter", label=verdicts[0].label)
    assert get_shown_names(page) == get_names(v for v in verdicts if v.label == verdicts[0].label)
    page.select_option("#class-filter", "")
    page.keyboard.type("/PLAin")
    assert get_shown_names(page) == ["plain.png"]
    expect(page.locator("#mark-counts")).to_have_text("Marked: 0 ID, 1 OOD")  # the typed "i" marked nothing


def test_marks_survive_a_reload_and_every_readable_image_is_saved(open_page, review):
    page, verdicts = open_page(review[0]), review[1]
    page.keyboard.type("oiiz")
    page.locator(".card button.ood").nth(3).click()
    page.keyboard.press("End")
    page.keyboard.press("i")  # on the unreadable image
    page.reload()
    expected_marks = ["ood", "id", "", "ood", ""]
    assert save_marks(page) == [[verdict.path, mark] for verdict, mark in zip(verdicts, expected_marks, strict=True)]
    page.click("#mark-all-id")
    assert [mark for _, mark in save_marks(page)] == ["ood", "id", "id", "ood", "id"]


def test_thumbnails_of_formats_that_a_browser_cannot_show(open_page, tmp_path):
    Image.new("RGB", (600, 300), (128,) * 3).save(tmp_path / "a.tiff")
    Image.fromarray(np.full((300, 600), 128 * 257, np.uint16)).save(tmp_path / "b.tiff")
    pillow_heif.from_pillow(Image.new("RGB", (256, 128), (128,) * 3)).save(tmp_path / "c.heic")
    run_predict(build_guard(), [tmp_path], tmp_path / "review.html", None)
    read_pixel = """async (image) => {
        await image.decode();
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.drawImage(image, 0, 0);
        return [image.naturalWidth, image.naturalHeight, context.getImageData(0, 0, 1, 1).data[0]];
    }"""
    images = open_page(tmp_path / "review.html").locator(".card img").all()
    assert [image.evaluate(read_pixel) for image in images] == [[192, 96, pytest.approx(128, abs=2)]] * 3


def test_page_of_10000_images_renders_only_the_visible_ones(open_page, tmp_path):
    ranks, thumbnail = np.random.default_rng(0).permutation(10_000).tolist(), encode_thumbnail(RGB[0])
    files = [tmp_path / f"{rank}.png" for rank in ranks]
    explanations = (
        Explanation(Verdict(str(file), "a", 1.0, float(rank), rank // 100 / 100, "known"), (), thumbnail)
        for file, rank in zip(files, ranks, strict=True)
    )
    with (tmp_path / "review.html").open("w", encoding="utf-8") as file:
        review_page.write_review_page(file, files, explanations, NeighborThumbnails(build_guard(), None))
    page = open_page(tmp_path / "review.html")
    assert get_shown_names(page)[:3] == ["0.png", "1.png", "2.png"]
    page.locator("#viewport").evaluate("(viewport) => viewport.scrollTo(0, viewport.scrollHeight / 2)")
    expect(page.get_by_text("5000.png", exact=True)).to_be_in_viewport()
    page.keyboard.press("End")
    page.keyboard.press("o")
    expect(page.locator(".card.ood")).to_be_in_viewport(ratio=1)
    assert page.locator(".card").count() < 100
    assert save_marks(page) == [[str(tmp_path / f"{rank}.png"), "ood" * (rank == 9999)] for rank in range(10_000)]


def test_too_many_images_are_refused_before_scoring(review, tmp_path, monkeypatch, network_passes):
    monkeypatch.setattr(review_page, "MAX_IMAGE_COUNT", 5)
    with pytest.raises(OodlabError, match="at most 5 images"):
        run_predict(build_guard(), [review[0].parent], tmp_path / "review.html", None)
    assert not network_passes and not any(tmp_path.iterdir())
