"""`train run=RUN data.path=LARGER_DIR`. A small untrained vision transformer stands in for DINOv2."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from builders import CLASS_COLORS, read_scores, write_tinted_images
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from oodlab import Guard
from oodlab.data.image_set import ImageSet
from oodlab.data.splits import split_as_given
from oodlab.data.training_record import Role, TrainingRecord
from oodlab.scoring.shared_pass import SharedPass

AMBER = (200, 200, 40)  # its name sorts before the other classes'
SPLIT_NAMES = ("train", "validation", "calibration", "test")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """larger/ has the 150 images of small/, 15 more of its classes, and 40 of a new class."""
    root = tmp_path_factory.mktemp("extension")
    for index, (name, color) in enumerate(CLASS_COLORS.items()):
        write_tinted_images(root / "small" / name, color, 50, index)
        write_tinted_images(root / "larger" / name, color, 5, 10 + index)
    shutil.copytree(root / "small", root / "larger", dirs_exist_ok=True)
    write_tinted_images(root / "larger" / "amber", AMBER, 40, 20)
    write_tinted_images(root / "unknown" / "Amber", AMBER, 30, 21)
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), root / "backbone.safetensors")
    return root


@pytest.fixture
def network_inputs(monkeypatch):
    """The number of images in each pass through a network."""
    counts, run_network = [], SharedPass._run_network
    monkeypatch.setattr(SharedPass, "_run_network", lambda *a: counts.append(len(a[1])) or run_network(*a))
    return counts


def compute_new_class_recall(run, root):
    verdicts = Guard.load(run).predict(root / "unknown")
    return np.mean([(verdict.verdict, verdict.label) == ("known", "amber") for verdict in verdicts])


@pytest.mark.parametrize("cross_fit", [True, False])
def test_frozen_backbone_embeds_only_new_images(run_command, root, tmp_path, network_inputs, cross_fit):
    model = ("model.name=test_vit", "model.size=32", f"weights={root}/backbone.safetensors")
    options = (f"cache.dir={tmp_path}/cache", "ood.test=[]", "detectors=[auto]")
    data = ("data=folder", f"data.path={root}/small", f"model.cross_fit={cross_fit}")
    first = run_command("train", *data, *model, *options, out=tmp_path / "first")
    network_inputs.clear()
    second = run_command("train", f"run={first}", f"data.path={root}/larger", *options, out=tmp_path / "second")
    assert sum(network_inputs) == 55
    guard = Guard.load(second)
    assert guard.classifier.classes == [*Guard.load(first).classifier.classes, "amber"]
    assert compute_new_class_recall(second, root) > 0.8
    assert next(guard.explain(root / "unknown")).neighbors[0].label == "amber"
    tested = run_command("evaluate", f"run={second}", *options, out=tmp_path / "tested")
    np.testing.assert_allclose(read_scores(tested)["auto"], read_scores(second)["auto"], atol=1e-3)


def test_trained_network_keeps_its_test_images(run_command, run_failing_command, root, tmp_path):
    options = ("model=mlp", "model.size=16", "trainer.max_epochs=8", "detectors=[msp]", f"ood.test=[{root}/unknown]")
    first = run_command("train", "data=folder", f"data.path={root}/small", *options, out=tmp_path / "first")
    extend = ("train", f"run={first}", f"data.path={root}/larger")
    assert "Amber is now a class, but is also in ood.test" in run_failing_command(*extend, out=tmp_path / "refused")
    message = run_failing_command(*extend[:2], f"data.path={root}/unknown", out=tmp_path / "refused")
    assert "must also have the run's classes" in message

    second = run_command(*extend, "ood.test=[]", "trainer.max_epochs=8", out=tmp_path / "second")
    before, after = (
        set(read_scores(run).query("set == 'id'")["id"].str.replace("small", "larger")) for run in (first, second)
    )
    assert before < after and before == {path for path in after if Path(path.replace("larger", "small")).exists()}
    assert {verdict.label for verdict in Guard.load(second).predict(root / "unknown")} == {"amber"}


@given(
    st.sampled_from([[""], ["train", "test"], ["train", "val"], ["train", "val", "test"]]),
    st.integers(60, 200),
    st.integers(30, 100),
    st.integers(0, 5),
)
def test_images_keep_their_splits_and_a_new_class_enters_each(layout, old_count, new_count, seed):
    count = old_count + new_count
    rng = np.random.default_rng(seed)
    labels = np.r_[rng.integers(2, size=old_count), np.full(new_count, 2)]
    images = ImageSet.from_array("id", rng.integers(256, size=(count, 8, 8, 1), dtype=np.uint8), labels)
    given_splits = np.resize(layout, count)
    old = split_as_given(images.take_first(old_count), given_splits[:old_count], seed, False)
    record = TrainingRecord().replace_own_splits(old).add_images(Role.TRAINED, old.train)
    new = record.add_images(Role.TUNED, old.validation).exclude_from_splits(
        split_as_given(images, given_splits, seed, False)
    )
    for name in SPLIT_NAMES:
        assert {index for index in getattr(new, name).ids if index < old_count} == set(getattr(old, name).ids)
        assert 2 in getattr(new, name).labels
    assert sum(len(getattr(new, name)) for name in SPLIT_NAMES) == count
