"""Data that is too large to load or decode at once, and OpenOOD's lists, on small synthetic fixtures."""

import io
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import yaml
from builders import CIFAR_PREPROCESSING, read_results, read_scores, write_color_dataset
from PIL import Image
from safetensors.torch import save_file

from oodlab.data.io import file_sets
from oodlab.data.io.arrays import read_npz
from oodlab.data.io.image_lists import ImageList, open_list_dataset
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.user_images import open_user_dataset
from oodlab.errors import OodlabError
from oodlab.models.library_models import get_imagenet_classes

IMAGES = np.random.default_rng(0).integers(256, size=(40, 9, 7, 3), dtype=np.uint8)
ARRAY_VARIANTS = {
    "plain": IMAGES,
    "gray": IMAGES[..., 0],
    "channels first": IMAGES.transpose(0, 3, 1, 2).copy(),
    "fortran": np.asfortranarray(IMAGES),
    "big-endian floats": (IMAGES / 255).astype(">f4"),
    "16 bits, mostly dark": np.r_[IMAGES[:1].astype(np.uint16) * 257, IMAGES[1:]],
}


@pytest.fixture
def decoded_paths(monkeypatch):
    """The paths of decoded files, with every directory treated as large."""
    paths, read_image = [], file_sets.read_image
    monkeypatch.setattr("oodlab.data.user_images.MAX_EAGER_FILE_COUNT", 0)
    monkeypatch.setattr(
        file_sets, "read_image", lambda path, *args, **kwargs: paths.append(path) or read_image(path, *args, **kwargs)
    )
    return paths


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", ARRAY_VARIANTS)
def test_disk_array_matches_loaded_array(tmp_path, monkeypatch, save, form):
    save(path := tmp_path / "a.npz", labels=np.arange(40) % 3, images=ARRAY_VARIANTS[form])
    loaded = read_npz(path).build_image_set("a", CIFAR_PREPROCESSING)
    monkeypatch.setattr("oodlab.data.io.npz.MAX_LOADED_BYTES", 400)
    monkeypatch.setattr("oodlab.data.io.npz_images.BLOCK_BYTES", 500)
    assert read_npz(path).images.nbytes == 0
    for limit in (None, 7, 99):
        images, expected = read_npz(path, limit).build_image_set("a", CIFAR_PREPROCESSING), loaded.take_first(limit)
        assert images.compute_digest() == expected.compute_digest()
        assert images.read_pixels(np.array([5, 0, 3])).equal(expected.read_pixels(np.array([5, 0, 3])))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_array_is_streamed_and_checksummed(tmp_path, monkeypatch, save):
    for setting in ("npz.MAX_LOADED_BYTES", "npz.BLOCK_BYTES", "npz_images.BLOCK_BYTES"):
        monkeypatch.setattr(f"oodlab.data.io.{setting}", 2**18)
    save(path := tmp_path / "a.npz", images=np.zeros((4000, 64, 64), np.uint8))
    tracemalloc.start()
    images = read_npz(path).build_image_set("a", Preprocessing.from_values(64, 0, 1, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(images) == 4000 and peak < 4000 * 64 * 64 / 5
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 255
    (tmp_path / "b.npz").write_bytes(content)
    with pytest.raises(OodlabError, match="not a readable"):
        read_npz(tmp_path / "b.npz")


def write_forged_npz(path, keep_directory_sizes=False, **shapes):
    """Write uint8 members whose headers, and optionally the zip directory, declare more data than is stored."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, shape in shapes.items():
            description = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(header := io.BytesIO(), description)
            archive.writestr(f"{name}.npy", header.getvalue() + bytes(2**14))
            if not keep_directory_sizes:
                archive.filelist[-1].file_size = header.tell() + int(np.prod(shape))
    return str(path)


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux resource limits")
def test_oversized_array_is_refused_under_resource_limits(tmp_path):
    cases = {
        "over 16 GiB": write_forged_npz(tmp_path / "a.npz", images=(2**24, 64, 64)),
        "claims the shape": write_forged_npz(tmp_path / "b.npz", True, images=(2**22, 32, 32)),
        "(1, 90000, 90000), which is over the limit": write_forged_npz(tmp_path / "c.npz", images=(1, 90_000, 90_000)),
        "limit of 20,000,000 images": write_forged_npz(tmp_path / "d.npz", images=(10**10, 1, 1)),
        "over 256 MiB": write_forged_npz(tmp_path / "e.npz", images=(16, 32, 32), labels=(10**10,)),
        "ends early": write_forged_npz(tmp_path / "f.npz", images=(2**22, 32, 32)),
    }
    code = """
import pathlib, resource, sys, time
from oodlab.data.io.arrays import OodlabError, read_npz
mapped = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**27,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
for path in sys.argv[1:]:
    try:
        read_npz(pathlib.Path(path))
    except OodlabError as error:
        print(error)
"""
    messages = subprocess.check_output([sys.executable, "-c", code, *cases.values()], text=True).splitlines()
    for expected, message in zip(cases, messages, strict=True):
        assert expected in message


def test_large_directory_defers_decoding_training_files(image_directory, decoded_paths):
    splits = open_user_dataset(image_directory, 0, ["blé"], False, detect_near_duplicates=False).split(
        CIFAR_PREPROCESSING
    )
    held_out = [splits.validation, splits.calibration, splits.test, *splits.unknown]
    assert [len(part) for part in held_out] == [15, 15, 20, 50] and len(decoded_paths) == 100
    assert len({path for part in (splits.train, *held_out) for path in part.ids}) == 150
    for part in (splits.train, splits.test):
        assert [Path(path).parent.name for path in part.ids] == [["=red", "green <b>"][i] for i in part.labels]
    decoded_paths.clear()
    assert (
        open_user_dataset(image_directory, 0, ["blé"], False, limit=4, detect_near_duplicates=False)
        .split(CIFAR_PREPROCESSING)
        .train.compute_digest()
        == splits.train.take_first(4).compute_digest()
    )
    assert len(decoded_paths) == 5 * 4


def test_duplicates_in_large_directory_stay_in_one_split(tmp_path, decoded_paths):
    for seed, name in enumerate(("train", "val")):
        write_color_dataset(tmp_path / name, 10, seed)
    train, val = tmp_path / "train" / "blé", tmp_path / "val" / "blé"
    shutil.copy(train / "00.png", val / "copy.png")
    Image.open(train / "01.png").save(val / "converted.bmp")
    splits = open_user_dataset(tmp_path, 0, [], True, detect_near_duplicates=False).split(CIFAR_PREPROCESSING)
    assert [path for path in decoded_paths if path.is_relative_to(train.parent)] == [train / "00.png"]
    held_out = {path for part in (splits.validation, splits.calibration, splits.test) for path in part.ids}
    assert len(held_out) == 31 and str(val / "copy.png") not in held_out
    assert len(splits.train) == 29 and str(train / "01.png") not in splits.train.ids
    with pytest.raises(OodlabError, match="copies of, ID images"):
        splits.exclude_id_images([file_sets.read_image_files("ood", sorted(train.iterdir()), CIFAR_PREPROCESSING)])


def test_imagenet_evaluation_maps_wordnet_ids_and_skips_training_files(run_command, tmp_path, decoded_paths):
    wordnet_ids = get_imagenet_classes(as_wordnet_ids=True)
    for seed, split in enumerate(("train", "val")):
        write_color_dataset(root := tmp_path / "imagenet" / split, 25, seed)
        for directory, index in zip(sorted(root.iterdir()), (0, 134, 517), strict=True):  # two are both called "crane"
            directory.rename(root / wordnet_ids[index])
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "net.safetensors")
    model = ("model.name=test_resnet", f"weights={weights}", "model.size=32", "detectors=[msp]", "ood.test=[uniform]")
    run = run_command("evaluate", "data=imagenet", f"data.path={root.parent}", *model, out=tmp_path / "run")
    test_scores = read_scores(run).query("set == 'id'")
    assert [wordnet_ids[label] for label in test_scores["label"]] == [
        Path(path).parent.name for path in test_scores["id"]
    ]
    assert set(decoded_paths) == set(root.rglob("*.png"))
    assert len(decoded_paths) <= 75 + 32  # each file once, and a sample for its bit depth


def write_list(root, benchmark, name, classes, images="images_classic", count=15):
    """Write images and a list in OpenOOD's layout. With no `classes`, the label is -1."""
    rng, lines = np.random.default_rng(list(name.encode())), []
    for label, directory in enumerate(classes or ["x"], start=0 if classes else -1):
        (root / images / name / directory).mkdir(parents=True)
        for index in range(count):
            tint = 200 * np.eye(3)[label] if classes else 100
            image = Image.fromarray((tint + rng.integers(50, size=(32, 32, 3))).astype(np.uint8))
            image.save(root / images / name / directory / f"{index} .png")
            lines.append(f"{name}/{directory}/{index} .png {label}\n")
    (path := root / "benchmark_imglist" / benchmark / f"{name}.txt").parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines))
    return path


@pytest.mark.parametrize(
    ("benchmark", "validation", "near", "far"),
    [
        ("cifar10", "tin", "cifar100 tin", "mnist svhn texture places365"),
        ("cifar100", "tin", "cifar10 tin", "mnist svhn texture places365"),
        ("imagenet", "openimage_o", "ssb_hard ninco", "inaturalist textures openimage_o"),
        ("imagenet200", "openimage_o", "ssb_hard ninco", "inaturalist textures openimage_o"),
    ],
)
def test_openood_benchmarks_run_from_their_layout(run_command, tmp_path, benchmark, validation, near, far):
    image_root_name = "images_classic" if "cifar" in benchmark else "images_largescale"
    for split in ("train", "val", "test"):
        write_list(tmp_path, benchmark, f"{split}_{benchmark}", ["red", "green", "blue"], image_root_name)
    for name in (f"val_{validation}", *(f"test_{name}" for name in f"{near} {far}".split())):
        write_list(tmp_path, benchmark, name, None, "images_classic" if "texture" in name else image_root_name, 4)
    data = (f"data=openood_{benchmark}", f"data.path={tmp_path}", "detectors=[msp]")
    run = run_command("train", *data, "model=mlp", "trainer.max_epochs=20", out=tmp_path / "run")
    auroc, test_scores = read_results(run).loc["msp", "auroc"], read_scores(run).query("set == 'id'")
    assert auroc[["Near", "Far"]].tolist() == pytest.approx([auroc[sets.split()].mean() for sets in (near, far)])
    assert len(test_scores) == 45 and set(test_scores["prediction"][test_scores["id"].str.contains("/red/")]) == {0}
    assert yaml.safe_load((run / "config.yaml").read_text())["ood"]["validation"][0].endswith(f"val_{validation}.txt")


def test_image_list_variants_are_parsed_and_errors_reported(tmp_path):
    train, _, test = (write_list(tmp_path, "a", f"{name}_a", ["b", "a"], count=3) for name in ("train", "val", "test"))
    clean = ImageList.read(test)
    test.write_text("\n" + test.read_text().replace("/", "\\").replace("png ", "png\t"), "utf-8-sig", newline="\r\n")
    shutil.rmtree(tmp_path / "images_classic" / "train_a")
    dataset = open_list_dataset(train, 0, None)
    assert (
        ImageList.read(test) == clean
        and dataset.classes == ["b", "a"]
        and len(dataset.split(CIFAR_PREPROCESSING).test) == 6
    )
    invalid_lists = {
        "": "lists no images",
        "a.png": "line 1",
        "a.png 0": "are not in",
        "test_a/a/0 .png 2": "the label 2",
    }
    for text, message in invalid_lists.items():
        test.write_text(text)
        with pytest.raises(OodlabError, match=message):
            open_list_dataset(train, 0, None)
