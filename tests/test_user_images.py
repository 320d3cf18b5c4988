"""A user's own images and models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from builders import CIFAR_PREPROCESSING, CLASS_COLORS, TinyNet, read_results, read_scores, write_color_dataset
from PIL import Image
from safetensors.torch import load_file, save_file

import oodlab as package
from oodlab.data.user_images import open_user_dataset
from oodlab.errors import OodlabError
from oodlab.models.classifier import hash_weights

CUSTOM_MODEL_OVERRIDES = (
    "data=folder",
    "model=custom",
    "model.target=builders.TinyNet",
    "detectors=[msp]",
    "ood.test=[uniform]",
)
PREPROCESSING_OVERRIDES = ("model.size=32", "model.mean=0.5", "model.std=0.25")
EVALUATE_KWARGS = {"size": 32, "mean": 0.5, "std": 0.25, "overrides": ["detectors=[msp]"]}


@pytest.fixture(scope="module")
def run(run_command, image_directory, tmp_path_factory):
    return run_command(
        "train",
        *CUSTOM_MODEL_OVERRIDES,
        f"data.path={image_directory}",
        "model.recipe.lr=0.02",
        out=tmp_path_factory.mktemp("own"),
    )


@pytest.fixture(scope="module")
def reversed_network(run):
    """The trained network with its outputs in the opposite order, and that order."""
    saved, network = load_file(run / "model" / "model.safetensors"), TinyNet()
    del saved["training_record"]
    network.load_state_dict({k.removeprefix("network."): v.flip(0) if "last" in k else v for k, v in saved.items()})
    return network, sorted(CLASS_COLORS)[::-1]


def load_splits(source, trained_elsewhere=False):
    dataset = open_user_dataset(source, 0, [], trained_elsewhere)
    splits = dataset.split(CIFAR_PREPROCESSING)
    return dataset.classes, [splits.train, splits.validation, splits.calibration, splits.test]


def test_table_system_files_and_duplicates_preserve_splits(tmp_path):
    files = write_color_dataset(tmp_path / "data", 20)
    classes, clean = load_splits(tmp_path / "data")
    rows = [f"{path.relative_to(tmp_path)};{name}".replace("/", "\\") for path, name in files.items()]
    (tmp_path / "labels.csv").write_text("\r\n".join(["My photos", "", "Path;LABEL", *rows[::-1]]), "utf-8-sig")
    (tmp_path / "data" / ".ipynb_checkpoints").mkdir()
    for ignored_file in (".DS_Store", "blé/._00.png", "blé/Thumbs.db", ".ipynb_checkpoints/a.png"):
        (tmp_path / "data" / ignored_file).write_text("ignored_file")
    for source in ("labels.csv", "data"):
        actual_classes, splits = load_splits(tmp_path / source)
        assert actual_classes == classes and [split.compute_digest() for split in splits] == [
            split.compute_digest() for split in clean
        ]
    for path in files:
        Image.open(path).save(path.with_suffix(".BMP"))
    duplicated_splits = load_splits(tmp_path / "data")[1]
    assert (
        sum(len(set(split.image_hashes)) for split in duplicated_splits) == 60 == sum(map(len, duplicated_splits)) / 2
    )


@pytest.mark.parametrize(
    ("given", "trained_elsewhere", "sources"),
    [
        (["train", "Valid", "test"], False, ["train", "Valid", "Valid", "test"]),
        (["train", "val"], False, ["train", "val", "val", "val"]),
        (["train", "test"], False, ["train", "train", "train", "test"]),
        (["train", "test"], True, ["train", "test", "test", "test"]),
    ],
)
def test_given_splits_are_preserved(tmp_path, given, trained_elsewhere, sources):
    for seed, name in enumerate(given):
        write_color_dataset(tmp_path / name, 10, seed)
    shutil.copy(tmp_path / "train" / "blé" / "00.png", tmp_path / given[-1] / "blé" / "copy.png")
    splits = load_splits(tmp_path, trained_elsewhere)[1]
    assert [{Path(path).parts[-3] for path in split.ids} for split in splits] == [{name} for name in sources]
    assert sum(map(len, splits)) == 30 * len(given)


def test_streamed_pixels_match_resident_pixels(image_directory, monkeypatch):
    resident = load_splits(image_directory)[1][0].read_pixels()
    monkeypatch.setattr("oodlab.data.io.file_sets.MAX_RESIDENT_BYTES", 0)
    assert load_splits(image_directory)[1][0].read_pixels().equal(resident)


def test_custom_network_requires_trust_code(run_command, run_failing_command, run, tmp_path):
    assert read_results(run, "misclassification")["test_error"].max() == 0
    assert "trust_code=true" in run_failing_command("evaluate", f"run={run}", out=tmp_path)
    assert "trust_code=true" in run_failing_command("train", f"resume={run}", out=tmp_path)
    assert read_scores(run_command("evaluate", f"run={run}", "trust_code=true", out=tmp_path)).equals(read_scores(run))


@pytest.mark.parametrize("command", ["evaluate run={}", "train run={} trainer.max_epochs=1"])
def test_training_images_are_excluded_after_directory_change(run_command, run, image_directory, tmp_path, command):
    shutil.copytree(image_directory, tmp_path / "data")
    write_color_dataset(tmp_path / "more", 30, seed=1)
    for path in (tmp_path / "more").rglob("*.png"):
        path.rename(tmp_path / "data" / path.parent.name / f"new{path.name}")
    run_command(*command.format(run).split(), "trust_code=true", f"data.path={tmp_path / 'data'}", out=tmp_path / "run")
    trained, tested = load_splits(image_directory)[1][0].ids, read_scores(tmp_path / "run").query("set == 'id'")["id"]
    assert len(tested) > 20
    assert {Path(path).parts[-2:] for path in trained}.isdisjoint(Path(path).parts[-2:] for path in tested)


def test_unknown_classes_are_held_out(run_command, image_directory, tmp_path):
    held_out = ("data.unknown_classes=['=red']", "model.trainable=head", "guard.accept=0.9")
    run_command("train", *CUSTOM_MODEL_OVERRIDES, f"data.path={image_directory}", *held_out, out=tmp_path)
    assert json.loads((tmp_path / "guard" / "model.json").read_text())["classes"] == ["blé", "green <b>"]
    assert read_results(tmp_path).loc[("msp", "unknown_classes"), "n_out"] == 50
    assert read_results(tmp_path, "misclassification")["test_error"].max() == 0


def test_class_names_and_paths_are_literal(run_command, tmp_path):
    root, class_names = tmp_path / "${x}", {"blé": "1.1", "=red": "1.10", "green <b>": "true"}
    for seed, split in enumerate(["training_set", "test_set"]):
        write_color_dataset(root / split, 12, seed)
        for old_name, new_name in class_names.items():
            (root / split / old_name).rename(root / split / new_name)
    settings = ("data.unknown_classes=[1.10]", "guard.accept=0.5")
    run = run_command(
        "train", *CUSTOM_MODEL_OVERRIDES, f"data.path={root}", *settings, "trainer.max_epochs=1", out=tmp_path / "run"
    )
    assert package.Guard.load(run, model=TinyNet(2)).classifier.classes == ["1.1", "true"]
    scores = read_scores(package.run("evaluate", f"run={run}", "trust_code=true", out=tmp_path / "again"))
    directories = scores["id"].map(lambda path: Path(path).parts[-3:-1] if "$" in str(path) else None)
    assert set(directories[scores["set"] == "id"]) == {("test_set", "1.1"), ("test_set", "true")}
    assert {name for _, name in directories[scores["set"] == "unknown_classes"]} == {"1.10"}
    options = EVALUATE_KWARGS | {"overrides": ["detectors=[msp]", *settings], "out": tmp_path / "python"}
    results = package.evaluate(TinyNet(2), root, ["uniform"], classes=["1.1", "true"], **options).set_index("set")
    assert results.loc["unknown_classes", "n_out"] == 24


def test_external_weights_match_classes_by_name(
    run_command, run_failing_command, image_directory, reversed_network, tmp_path
):
    network, classes = reversed_network
    torch.save(network.state_dict(), tmp_path / "net.pth")
    (tmp_path / "classes.txt").write_text("\r\n".join(classes).upper(), "utf-8-sig")
    arguments, out = (
        ("evaluate", *CUSTOM_MODEL_OVERRIDES, f"data.path={image_directory}", f"weights={tmp_path}/net.pth"),
        tmp_path / "run",
    )
    assert "model.size, model.mean, model.std" in run_failing_command(*arguments, out=out)
    assert "State the model's classes" in run_failing_command(*arguments, *PREPROCESSING_OVERRIDES, out=out)
    assert "do not each match" in run_failing_command(
        *arguments, *PREPROCESSING_OVERRIDES, "model.classes=[a,b,c]", out=out
    )
    run_command(*arguments, *PREPROCESSING_OVERRIDES, f"model.classes={tmp_path}/classes.txt", out=out)
    assert read_results(out, "misclassification")["test_error"].max() == 0


def test_evaluate_accepts_directory_loader_and_arrays(image_directory, reversed_network, tmp_path):
    network, classes = reversed_network
    before, noise = hash_weights(network), {"static": torch.rand(30, 3, 32, 32)}
    dataset = torchvision.datasets.ImageFolder(image_directory)
    pair = ([image for image, _ in dataset], [classes.index(dataset.classes[label]) for label in dataset.targets])
    for index, data in enumerate([image_directory, torch.utils.data.DataLoader(dataset), pair]):
        table = package.evaluate(network, data, noise, classes=classes, out=tmp_path / str(index), **EVALUATE_KWARGS)
        assert table["test_error"].max() == 0 and table.iloc[0][["set", "n_in", "n_out"]].tolist() == ["static", 60, 30]
    assert hash_weights(network) == before and network.training
    assert package.Guard.load(table.attrs["folder"], model=TinyNet()).predict(image_directory / "blé")[0].label == "blé"
    with pytest.raises(OodlabError, match="but there are 4 classes"):
        package.evaluate(network, image_directory, classes=[*classes, "x"], out=tmp_path / "bad", **EVALUATE_KWARGS)


@pytest.mark.parametrize(
    ("library", "name", "head"),
    [("timm", "test_resnet", "fc"), ("timm", "test_vit", "head"), ("torchvision", "squeezenet1_1", "classifier.1")],
)
def test_library_guard_loads_offline(run_command, image_directory, tmp_path, library, name, head):
    torch.manual_seed(0)
    network = (timm.create_model if library == "timm" else torchvision.models.get_model)(name)
    save_file(network.state_dict(), tmp_path / "net.safetensors")
    model = (f"model={library}", f"model.name={name}", f"weights={tmp_path}/net.safetensors")
    tuning = ("model.size=32", "model.trainable=all", "trainer.max_epochs=1") if library == "torchvision" else ()
    run = run_command(
        "train", "data=folder", f"data.path={image_directory}", *model, *tuning, "limit=30", out=tmp_path / "run"
    )
    (tmp_path / "net.safetensors").unlink()
    guard, tested = (
        package.Guard.load(shutil.move(run / "guard", tmp_path / "moved")),
        read_scores(run).query("set == 'id'"),
    )
    assert guard.classifier.head_name == head
    assert [verdict.score for verdict in guard.predict(tested["id"])] == pytest.approx(
        tested["auto"].tolist(), abs=1e-3
    )
    if library == "timm":
        assert (tested["label"] == tested["prediction"]).mean() > 0.9
        image = Image.open(tested["id"].iloc[0])
        expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(image)
        pixels = torch.tensor(guard.classifier.preprocessing.resize_image(image)).permute(2, 0, 1) / 255
        torch.testing.assert_close((pixels - guard.classifier.mean) / guard.classifier.std, expected, atol=0.04, rtol=0)


def test_timm_directory_requires_matching_head(run_command, run_failing_command, image_directory, tmp_path):
    from timm.models._hub import save_for_hf

    save_for_hf(timm.create_model("test_resnet", num_classes=4), tmp_path / "saved", safe_serialization=True)
    arguments = ("evaluate", "data=folder", f"data.path={image_directory}", f"model.name='local-dir:{tmp_path}/saved'")
    names = ",".join(f"'{name}'" for name in CLASS_COLORS)
    assert "there are 3 classes" in run_failing_command(*arguments, f"model.classes=[{names}]", out=tmp_path / "run")
    run_command(*arguments, f"model.classes=[{names},other]", "limit=20", out=tmp_path / "run")
    assert package.Guard.load(tmp_path / "run").classifier.classes == [*CLASS_COLORS, "other"]


def test_pretrained_model_on_real_photos(run_command, real_data, tmp_path):
    photos = (f"data.path={real_data}/photos/known", f"ood.test=['{real_data}/photos/unknown']", "detectors=[msp,auto]")
    run_command("train", "data=folder", *photos, "model=timm", "model.name=resnet18.a1_in1k", out=tmp_path / "head")
    assert read_results(tmp_path / "head", "misclassification")["test_error"].max() < 8
    assert read_results(tmp_path / "head")["auroc"].min() > 94
    run_command("evaluate", "data=folder", *photos, "limit=30", out=tmp_path / "as_it_is")
    assert read_results(tmp_path / "as_it_is", "misclassification")["test_error"].max() < 45  # of 1,000 classes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data.path=null", "data.path="),
        ("data.path=missing", "no directory or file"),
        ("data.unknown_classes=[cat]", "Unknown class"),
        ("guard.accept=0.99", "at least 99 calibration images, and there are 22"),
        ("ood.test=['{directory}/blé']", "copies of, ID images"),
        ("data.layout=flat", "data.layout"),
        ("++data={{unknown_classes:[1.10]}}", "parsed as 1.1. Put it in quotes"),
        ("guard.accept=95", "guard.accept=95: Input should be less than 1"),
        ("guard.detector=odin", "guard.detector=odin is not among msp"),
        ("model.head=nope", "no layer 'nope'"),
        ("model.mean=128", "not to 255"),
        ("+model.options.depth=3", "depth"),
    ],
)
def test_invalid_input_is_rejected_before_training(run_failing_command, image_directory, tmp_path, arguments, message):
    given = (f"data.path={image_directory}", arguments.format(directory=image_directory))
    assert message in run_failing_command("train", *CUSTOM_MODEL_OVERRIDES, *given, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_npz_with_string_labels_trains(run_command, tmp_path):
    labels = np.arange(200) % 2
    images = np.random.default_rng(0).random((200, 6, 6)) * (0.5 + labels / 2)[:, None, None]
    np.savez(tmp_path / "a.npz", images=images, labels=np.array(["dim", "bright"])[labels])
    run_command(
        "train",
        "data=folder",
        f"data.path={tmp_path}/a.npz",
        "model=mlp",
        "trainer.max_epochs=200",
        out=tmp_path / "run",
    )
    assert read_results(tmp_path / "run", "misclassification")["test_error"].max() < 20
