"""No image that a model was trained, fitted or tuned on, nor a copy of one, is tested or calibrated on."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import create_smooth_image, read_scores, write_smooth_dataset
from safetensors.torch import load_file, save_file

from oodlab.data.image_set import ImageSet
from oodlab.data.splits import split_at_random
from oodlab.data.training_record import RECORD_KEY, Role, TrainingRecord
from oodlab.errors import OodlabError
from oodlab.scoring.saved_model import load_model

COMMON_OVERRIDES = ("cache.max_gb=0", "detectors=[msp]", "ood.test=[]")
MODEL_OVERRIDES = ("model=mlp", "model.size=16")


def create_image_set(seeds, size=32):
    images = np.stack([create_smooth_image(seed, size) for seed in seeds])
    return ImageSet.from_array("id", images, np.array(seeds) % 2)


def read_record(path):
    return TrainingRecord.from_state(load_file(path) if path.suffix == ".safetensors" else torch.load(path))


def count_images(run_directory, role):
    return len(read_record(run_directory / "model" / "model.safetensors").select_roles(role).rows)


def read_tested_seeds(run_directory, set_name="id"):
    scores = read_scores(run_directory)
    return [int(Path(path).name.partition("_")[0]) for path in scores["id"][scores["set"] == set_name]]


def find_seeds(run_directory, roles, seeds=range(200)):
    record = read_record(run_directory / "model" / "model.safetensors").select_roles(roles)
    return set(np.array(seeds)[np.isin(create_image_set(seeds).image_hashes, record.image_hashes)].tolist())


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_smooth_dataset(tmp_path_factory.mktemp("data"), range(200))


@pytest.fixture(scope="module")
def trained_run(run_command, data_directory, tmp_path_factory):
    """Outlier Exposure on seeds 1000 to 1037, and on 2 resized copies of OOD test images."""
    root = tmp_path_factory.mktemp("trained")
    write_smooth_dataset(root / "outliers", range(1000, 1038))
    write_smooth_dataset(root / "outliers", [2000, 2001], size=48)
    write_smooth_dataset(root / "ood", range(2000, 2020))
    data = ("data=folder", f"data.path={data_directory}", f"model.recipe.outliers={root / 'outliers'}")
    overrides = (*data, *MODEL_OVERRIDES, *COMMON_OVERRIDES, f"ood.test=[{root / 'ood'}]", "trainer.max_epochs=1")
    return run_command("train", *overrides, out=root / "run")


def test_three_encodings_of_random_labels_give_chance_accuracy(run_command, tmp_path):
    """Exact matching alone gives 68%. With 67 independent test images, 50% has a standard error of 6 points."""
    data = ("data=folder", f"data.path={write_smooth_dataset(tmp_path / 'data', range(334), with_copies=True)}")
    run = run_command(
        "train", *data, *MODEL_OVERRIDES, *COMMON_OVERRIDES, "trainer.max_epochs=30", out=tmp_path / "run"
    )
    scores = read_scores(run)
    assert set(np.unique(read_tested_seeds(run), return_counts=True)[1]) == {3}
    assert (scores["label"] == scores["prediction"]).mean() == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("name", ["model/model.safetensors", "guard/model.safetensors", "checkpoints/classifier.ckpt"])
def test_weights_file_holds_record(trained_run, name):
    record = read_record(trained_run / name)
    counts = [len(record.select_roles(role).rows) for role in (Role.TRAINED, Role.TUNED, Role.OWN_TEST)]
    assert counts == [100 + 38, 30, 40]


def test_copied_weights_keep_test_split_after_file_is_added(run_command, trained_run, data_directory, tmp_path):
    weights = shutil.copy(trained_run / "model" / "model.safetensors", tmp_path / "best.safetensors")
    data = write_smooth_dataset(shutil.copytree(data_directory, tmp_path / "data"), [999])
    overrides = ("data=folder", f"data.path={data}", f"weights={weights}", "model.classes=[a,b]")
    run = run_command("evaluate", *overrides, *MODEL_OVERRIDES, *COMMON_OVERRIDES, out=tmp_path / "run")
    assert set(read_tested_seeds(run)) - {999} == set(read_tested_seeds(trained_run))
    assert not find_seeds(run, Role.OWN_CALIBRATION) & find_seeds(trained_run, Role.TRAINED | Role.TUNED)


def test_resized_copies_of_recorded_images_are_not_tested(run_command, trained_run, tmp_path):
    write_smooth_dataset(tmp_path / "data", range(300), size=24)
    write_smooth_dataset(tmp_path / "ood", range(1030, 1060), size=24)
    data = (f"data.path={tmp_path / 'data'}", "data.all_held_out=true", f"ood.test=[{tmp_path / 'ood'}]")
    run = run_command("evaluate", f"run={trained_run}", *data, out=tmp_path / "run")
    tested_seeds = set(read_tested_seeds(run))
    assert len(tested_seeds) > 50 and not tested_seeds & find_seeds(trained_run, Role.TRAINED | Role.TUNED)
    assert sorted(read_tested_seeds(run, "ood")) == list(range(1038, 1060))


def test_legacy_hashes_exclude_images_and_their_copies(run_command, trained_run, data_directory, tmp_path):
    state = load_file(trained_run / "model" / "model.safetensors")
    del state[RECORD_KEY]
    (model_directory := tmp_path / "old" / "model").mkdir(parents=True)
    save_file(state, model_directory / "model.safetensors")
    digests = [hashlib.sha256(create_smooth_image(seed).tobytes()).digest()[:8] for seed in range(100)]
    np.save(model_directory / "trained_on.npy", np.frombuffer(b"".join(digests), np.uint64))
    data = write_smooth_dataset(tmp_path / "data", range(200), with_copies=True)
    overrides = (f"weights={model_directory / 'model.safetensors'}", "model.classes=[a,b]", *MODEL_OVERRIDES)
    data_overrides = ("data=folder", f"data.path={data}", "data.detect_near_duplicates=false")
    run = run_command("evaluate", *overrides, *data_overrides, *COMMON_OVERRIDES, out=tmp_path / "run")
    assert len(read_tested_seeds(run)) == 120 and min(read_tested_seeds(run)) >= 100


def test_image_list_training_set_is_recorded(run_command, data_directory, tmp_path):
    for split, seeds in (("train", range(100)), ("val", range(100, 140)), ("test", range(140, 200))):
        lines = (f"{data_directory / 'ab'[seed % 2]}/{seed}_.png {seed % 2}\n" for seed in seeds)
        (tmp_path / f"{split}.txt").write_text("".join(lines))
    overrides = ("data=lists", f"data.path={tmp_path / 'train.txt'}", "trainer.max_epochs=1")
    trained = run_command("train", *overrides, *MODEL_OVERRIDES, *COMMON_OVERRIDES, out=tmp_path / "trained")
    run = run_command("evaluate", f"run={trained}", "data=folder", f"data.path={data_directory}", out=tmp_path / "run")
    assert sorted(read_tested_seeds(run)) == list(range(140, 200))


def test_tuning_and_fitting_sets_are_recorded(run_command, run_failing_command, trained_run, tmp_path):
    validation = write_smooth_dataset(tmp_path / "validation", range(3000, 3020))
    overrides = (f"run={trained_run}", f"ood.validation=[{validation}]", "detectors=[energy,auto]")
    tuned = run_command("tune", *overrides, "+tune.grid.energy.temperature=[1,2]", out=tmp_path / "tuned")
    assert [count_images(tuned, role) for role in (Role.TUNED, Role.FITTED_OUTLIER)] == [30 + 20 + 1, 20]  # 1: its path
    copies = write_smooth_dataset(tmp_path / "copies", range(3000, 3020), size=40)
    message = run_failing_command("evaluate", f"run={tuned}", f"ood.test=[{copies}]", out=tmp_path / "run")
    assert "20 of its 20 images are, or are copies of, images that the model was trained or tuned on" in message


def test_abnormality_outliers_are_recorded(run_command, trained_run, tmp_path):
    outliers = write_smooth_dataset(tmp_path / "outliers", range(4000, 4010))
    overrides = ("detectors=[abnormality]", f"abnormality.outliers={outliers}", "abnormality.least_steps=1")
    run = run_command("train", f"run={trained_run}", *overrides, "trainer.max_epochs=1", out=tmp_path / "run")
    assert count_images(run, Role.TRAINED) == count_images(trained_run, Role.TRAINED) + 10
    assert read_tested_seeds(run) == read_tested_seeds(trained_run)


def test_own_splits_keep_their_near_duplicates():
    """As CIFAR-10's official test split must."""
    images = create_image_set([*range(50), *range(50)], 32)
    pixels = images.read(images.rows).copy()
    pixels[50:, 0, 0] += 1
    splits = split_at_random(ImageSet.from_array("id", pixels, images.labels), 0)
    record = TrainingRecord().add_images(Role.TRAINED, splits.train)
    assert record.replace_own_splits(splits).exclude_from_splits(splits) is splits
    assert not set(record.exclude_from_splits(splits).test.rows % 50) & set(splits.train.rows % 50)


def test_fully_recorded_data_is_refused():
    record = TrainingRecord().add_images(Role.TRAINED, create_image_set(range(40)))
    with pytest.raises(OodlabError, match="Too few held-out images remain after excluding 20"):
        record.exclude_from_splits(split_at_random(create_image_set(range(40), size=48), 0))


def test_guard_holds_no_signatures(demo_run):
    model, guard = (load_model(demo_run / name).classifier.training_record for name in ("model", "guard"))
    assert np.array_equal(guard.image_hashes, model.image_hashes)
    assert np.isnan(guard.signatures).all() and np.isfinite(model.signatures).any()
