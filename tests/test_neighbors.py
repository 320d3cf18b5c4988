"""A guard names an image's nearest training images, and reveals neither directories nor pictures unless asked."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity
from test_cross_fitting import train  # noqa: F401

from oodlab import Guard, OodlabError, Verdict
from oodlab.data.io.python_inputs import collect_images
from oodlab.runs import neighbor_indexing
from oodlab.scoring.neighbor_index import NEIGHBORS_FILE

pytestmark = pytest.mark.xdist_group("neighbors")


@pytest.fixture(scope="module")
def cross_fitted_run(train, image_directory, tmp_path_factory):  # noqa: F811
    return train(f"data.path={image_directory}", "ood.test=[uniform]", out=tmp_path_factory.mktemp("cross_fitted"))


@pytest.fixture(scope="module")
def msp_run(run_command, image_directory, tmp_path_factory):
    model = ("model=mlp", "model.size=8", "detectors=[msp]", "trainer.max_epochs=2", "guard.thumbnails=true")
    data = ("data=folder", f"data.path={image_directory}", "ood.test=[uniform]")
    return run_command("train", *data, *model, out=tmp_path_factory.mktemp("msp"))


def read_page_records(page_path, class_name):
    prefix = f'<script type="application/json" class="{class_name}">'
    lines = page_path.read_text(encoding="utf-8").splitlines()
    return [json.loads(line[len(prefix) : -len("</script>")]) for line in lines if line.startswith(prefix)]


@pytest.mark.parametrize("run_name", ["cross_fitted_run", "msp_run"])
def test_neighbors_equal_an_exhaustive_search(request, run_name, image_directory):
    run = request.getfixturevalue(run_name)
    guard, queries = Guard.load(run), np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    paths = guard.neighbor_index.paths
    assert len(paths) == json.loads((run / "manifest.json").read_text())["splits"]["train"]["images"]
    pixels = collect_images([queries, *(image_directory / path for path in paths)], guard.classifier.preprocessing)
    with torch.no_grad():
        features = guard.classifier.extract_activations(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)["features"]
    explanations = list(guard.explain(queries))
    assert [explanation.verdict for explanation in explanations] == guard.predict(queries)
    for explanation, expected in zip(explanations, cosine_similarity(features[:4], features[4:]), strict=True):
        similarities = [neighbor.similarity for neighbor in explanation.neighbors]
        assert similarities == pytest.approx(np.sort(expected)[:-4:-1], abs=1e-3)
        for neighbor in explanation.neighbors:
            assert neighbor.similarity == pytest.approx(expected[paths.index(neighbor.path)], abs=1e-3)
            assert neighbor.label == Path(neighbor.path).parent.name


def test_default_guard_holds_no_directory_name_and_no_thumbnail(cross_fitted_run, image_directory):
    assert not Guard.load(cross_fitted_run).neighbor_index.thumbnails
    assert not any(
        image_directory.name.encode() in path.read_bytes() for path in (cross_fitted_run / "guard").iterdir()
    )


def test_files_outside_the_data_directory_keep_only_their_names(tmp_path):
    files = [tmp_path / "data/a/1.png", tmp_path / "private/2.png", tmp_path / "data/../private/3.png"]
    names = neighbor_indexing._remove_directories([*map(str, files)], str(tmp_path / "data/labels.csv"))
    assert names == ["a/1.png", "2.png", "3.png"]


def test_requested_thumbnails_show_the_training_files(msp_run, image_directory):
    index = Guard.load(msp_run).neighbor_index
    for path, content in zip(index.paths, index.thumbnails, strict=True):
        with Image.open(image_directory / path) as original, Image.open(io.BytesIO(content)) as thumbnail:
            assert thumbnail.size == original.size
            assert np.mean(thumbnail, (0, 1)) == pytest.approx(np.mean(original, (0, 1)), abs=4)


def test_evaluate_keeps_the_index_and_drops_unrequested_thumbnails(run_command, msp_run, tmp_path, monkeypatch):
    monkeypatch.setattr(neighbor_indexing, "_read_training_images", None)
    run_command("evaluate", f"run={msp_run}", "guard.thumbnails=false", out=tmp_path)
    before, after = (Guard.load(run).neighbor_index for run in (msp_run, tmp_path))
    assert (after.paths, after.thumbnails) == (before.paths, []) and after.vectors.equal(before.vectors)


@pytest.mark.parametrize(
    ("run_name", "is_shipped", "has_pictures"),
    [("cross_fitted_run", False, True), ("cross_fitted_run", True, False), ("msp_run", True, True)],
)
def test_page_pictures_neighbors_from_the_run_or_the_guard(
    request, run_command, image_directory, tmp_path, run_name, is_shipped, has_pictures
):
    guard_directory = request.getfixturevalue(run_name) / "guard"
    guard_directory = shutil.copytree(guard_directory, tmp_path / "shipped") if is_shipped else guard_directory
    Image.new("RGB", (9, 9), "red").save(query := tmp_path / "query.png")
    run_command("predict", guard_directory, query, "--out", tmp_path / "review.html")
    records = read_page_records(tmp_path / "review.html", "training-image-data")
    assert [bool(record["thumbnail"]) for record in records] == [has_pictures] * 3
    assert all((image_directory / record["path"]).exists() for record in records)


def test_page_decodes_each_file_once(run_command, cross_fitted_run, image_directory, tmp_path, monkeypatch):
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file, *a, **k: (opened.append(file.name), open_image(file, *a, **k))[1])
    queries = sorted(image_directory.glob("*/0*"))
    run_command("predict", cross_fitted_run, *queries, queries[0], "--out", tmp_path / "review.html")
    assert len(queries) < len(opened) == len(set(opened))


def test_neighbor_columns_follow_the_released_ones(run_command, cross_fitted_run, image_directory, tmp_path):
    query, output_path = max(image_directory.glob("*/*.png")), tmp_path / "verdicts.csv"
    (empty_file := tmp_path / "empty.png").touch()
    run_command("predict", cross_fitted_run, query, empty_file, "--neighbors", 2, "--out", output_path)
    table = pd.read_csv(output_path)
    assert list(table)[:7] == list(Verdict._fields[:7]) and list(table)[-1] == "neighbor_2_similarity"
    expected = [query.relative_to(image_directory).as_posix(), query.parent.name, pytest.approx(1, abs=1e-3)]
    assert table.iloc[0, 7:10].tolist() == expected and table.iloc[1, 7:].isna().all()


def test_guard_without_an_index_says_so_and_still_writes_a_page(run_command, run_failing_command, tmp_path):
    run = ROOT / "tests" / "stored" / "format_1"
    Image.new("L", (8, 8)).save(query := tmp_path / "query.png")
    assert "guard.neighbors=true" in run_failing_command("predict", run, query, "--neighbors", 1)
    run_command("predict", run, query, "--out", tmp_path / "review.html")
    assert [record["neighbors"] for record in read_page_records(tmp_path / "review.html", "image-data")] == [[]]


def test_damaged_index_is_refused_and_a_removed_one_is_not_needed(msp_run, tmp_path):
    index_path = shutil.copytree(msp_run / "guard", tmp_path / "guard") / NEIGHBORS_FILE
    index_path.write_bytes(index_path.read_bytes()[:-1])
    with pytest.raises(OodlabError, match="is damaged"):
        Guard.load(tmp_path)
    index_path.unlink()
    image = Image.new("RGB", (8, 8))
    assert Guard.load(tmp_path).predict(image) == Guard.load(msp_run).predict(image)
