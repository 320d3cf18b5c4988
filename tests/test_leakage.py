"""Copies and groups stay in one split."""

import io
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest
from builders import create_smooth_image, write_smooth_dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.fft import dctn
from sklearn.datasets import load_digits, load_sample_images

from oodlab.data.builtin.synthetic import sample_patches
from oodlab.data.duplicates import MAX_CLUSTER_SIZE, find_duplicate_ids
from oodlab.data.groups import group_by_name, group_duplicates
from oodlab.data.image_set import ImageSet
from oodlab.data.io.arrays import ImageArrays
from oodlab.data.io.image_lists import open_list_dataset
from oodlab.data.perceptual_signatures import compute_signatures
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.splits import split_at_random
from oodlab.data.user_images import open_user_dataset
from oodlab.errors import OodlabError

PREPROCESSING = Preprocessing.from_values(8, 0, 1)


def list_splits(splits):
    return [splits.train, splits.validation, splits.calibration, splits.test]


def load_splits(source, trained_elsewhere=False, **options):
    return list_splits(open_user_dataset(source, 0, [], trained_elsewhere, **options).split(PREPROCESSING))


def get_prefixes(images):
    """File names are PREFIX_ANYTHING, where the prefix identifies an original image or a patient."""
    return {Path(path).name.partition("_")[0] for path in images.ids}


def encode_jpeg(image, quality):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def count_clusters(images):
    return len(set(group_duplicates(ImageSet.from_array("id", images)).duplicate_ids))


@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 3)), min_size=1, max_size=200), st.integers(0, 9))
def test_splits_partition_images_and_keep_duplicates_together(pairs, seed):
    values, labels = np.array(pairs).T
    splits = list_splits(split_at_random(ImageSet.from_array("id", values.reshape(-1, 1, 1, 1), labels), seed))
    assert sorted(np.concatenate([split.ids for split in splits])) == list(range(len(pairs)))
    assert sum(len(set(values[split.ids])) for split in splits) == len(set(values))


@given(st.lists(st.integers(1, 60), min_size=4, max_size=12), st.integers(0, 9))
def test_four_groups_of_any_size_fill_all_splits(group_sizes, seed):
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    values = np.arange(len(groups))
    images = group_by_name(
        ImageSet.from_array("id", values.reshape(-1, 1, 1, 1) / 720, values % 2), list(map(str, groups))
    )
    splits = list_splits(split_at_random(images, seed))
    assert all(map(len, splits)) and sum(len(set(groups[split.ids])) for split in splits) == len(group_sizes)


@pytest.mark.parametrize("group_size", [1, 5])
@pytest.mark.parametrize(("count", "sizes"), [(400, [200, 60, 60, 80]), (100_000, [86_000, 2000, 2000, 10_000])])
def test_splits_are_stratified_and_held_out_sizes_are_capped(count, sizes, group_size):
    groups = np.arange(count) // group_size
    images = ImageSet.from_array("id", np.linspace(0, 1, count).reshape(-1, 1, 1, 1), groups % 4)
    images = group_by_name(images, list(map(str, groups)))
    splits = split_at_random(images, 0)
    assert [np.bincount(split.labels).tolist() for split in list_splits(splits)] == [[size // 4] * 4 for size in sizes]
    assert set(split_at_random(images, 1).test.ids) != set(splits.test.ids)


def test_signature_equals_scipy_dct():
    image = np.asarray(create_smooth_image(0, 300).convert("L"))
    spectrum = dctn(image.astype(float), norm="ortho") / 300
    expected = [spectrum[row, column] for row in range(8) for column in range(8 - row)] + [0] * 8
    for pixels in (image, image[..., None] / 255, np.stack([image] * 3, -1)):
        np.testing.assert_allclose(compute_signatures(pixels[None])[0], expected, rtol=2e-3, atol=0.01)


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: encode_jpeg(image, 40),
        lambda image: image.resize((32, 32), Image.Resampling.BILINEAR),
        lambda image: encode_jpeg(image.resize((150, 50)), 75),
    ],
    ids=["jpeg", "half size", "stretched jpeg"],
)
def test_copies_of_photographs_match_their_originals(transform):
    originals = [Image.fromarray(patch) for patch in sample_patches(load_sample_images().images, 150, 64)]
    images = [*originals, *map(transform, originals)]
    signatures = np.concatenate([compute_signatures(np.asarray(image)[None]) for image in images])
    duplicate_ids = find_duplicate_ids(np.arange(300, dtype=np.uint64), signatures)
    assert (duplicate_ids[150:] == duplicate_ids[:150]).all() and len(set(duplicate_ids)) > 145  # patches can overlap


def test_similar_digits_rarely_match():
    assert count_clusters(load_digits().images[..., None] / 16) >= 1797 - 4


def test_fixed_camera_frames_do_not_match(caplog):
    noise = np.random.default_rng(0).normal(0, 3, (300, 32, 32, 3))
    frames = (np.asarray(create_smooth_image(0)) + noise).clip(0, 255).astype(np.uint8)
    splits = load_splits(ImageArrays(frames, np.arange(300) % 2, ["a", "b"]))
    assert [len(set(split.group_ids)) for split in splits] == [150, 45, 45, 60]
    assert "All 300 images are nearly identical" in caplog.text


def test_chain_of_matches_is_bounded():
    first, last = (np.asarray(create_smooth_image(seed)) / 255 for seed in (0, 1))
    cross_fade = first + np.linspace(0, 1, 400).reshape(-1, 1, 1, 1) * (last - first)
    duplicate_ids = group_duplicates(ImageSet.from_array("id", cross_fade)).duplicate_ids
    assert 1 < np.unique(duplicate_ids, return_counts=True)[1].max() <= MAX_CLUSTER_SIZE


def test_copies_share_one_split_above_eager_file_count(tmp_path, monkeypatch):
    monkeypatch.setattr("oodlab.data.user_images.MAX_EAGER_FILE_COUNT", 0)
    splits = load_splits(write_smooth_dataset(tmp_path, range(40), with_copies=True))
    assert [len(get_prefixes(split)) for split in splits] == [20, 6, 6, 8]
    assert [len(set(split.duplicate_ids)) for split in splits] == [20, 6, 6, 8]


def test_splits_are_picklable(tmp_path):
    for split in load_splits(write_smooth_dataset(tmp_path, range(20))):
        restored = pickle.loads(pickle.dumps(split))
        assert restored.read_pixels().equal(split.read_pixels()) and (restored.group_ids == split.group_ids).all()


def test_copies_in_npz_share_one_split(tmp_path):
    originals = [create_smooth_image(seed) for seed in range(100)]
    images = np.stack([*originals, *(encode_jpeg(image, 75) for image in originals)])
    np.savez(tmp_path / "a.npz", images=images, labels=np.arange(200) % 2)
    assert [len(set(split.ids % 100)) for split in load_splits(tmp_path / "a.npz")] == [50, 15, 15, 20]


@pytest.mark.parametrize("as_lists", [False, True])
def test_copies_of_earlier_given_splits_are_excluded(tmp_path, monkeypatch, as_lists):
    monkeypatch.setattr("oodlab.data.user_images.MAX_EAGER_FILE_COUNT", 0)
    for split, seeds, size in (("train", range(20), 64), ("val", range(16, 30), 48), ("test", range(-4, 40), 40)):
        write_smooth_dataset(tmp_path / split, [seed % 44 for seed in seeds], size=size)
        paths = [path.relative_to(tmp_path) for path in (tmp_path / split).rglob("*.png")]
        (tmp_path / f"{split}.txt").write_text("".join(f"{path} {'ab'.index(path.parent.name)}\n" for path in paths))
    if as_lists:
        splits = list_splits(open_list_dataset(tmp_path / "train.txt", 0, None, None, True).split(PREPROCESSING))
    else:
        splits = load_splits(tmp_path, trained_elsewhere=True)
    train, validation, calibration, test = (sorted(map(int, get_prefixes(split))) for split in splits)
    assert [train, sorted(validation + calibration), test] == [[*range(20)], [*range(20, 30)], [*range(30, 44)]]


def test_conflicting_labels_are_named(tmp_path, caplog):
    write_smooth_dataset(tmp_path, range(20))
    for seed in (0, 2):
        create_smooth_image(seed).save(tmp_path / "b" / f"{seed}_copy.jpg")
    with caplog.at_level(logging.INFO, "oodlab"):
        splits = load_splits(tmp_path)
    assert sum(len(get_prefixes(split)) for split in splits) == 20
    assert "2 images have copies with different labels" in caplog.text
    assert f"{tmp_path / 'a' / '2_.png'} (a), {tmp_path / 'b' / '2_copy.jpg'} (b)" in caplog.text


def test_set_of_identical_images_is_refused():
    images = np.stack([create_smooth_image(0)] * 200)
    with pytest.raises(OodlabError, match="the 200 images are copies of 1 distinct image"):
        load_splits(ImageArrays(images, np.arange(200) // 199, ["a", "b"]))


@pytest.fixture(scope="module")
def patient_directory(tmp_path_factory):
    """20 patients with 3 images in each class, in images/ and in labels.csv."""
    root, rows = tmp_path_factory.mktemp("patients"), ["path,label,Patient (ID)"]
    for seed in range(120):
        (path := root / "images" / "ab"[seed % 2] / f"p{seed // 6}_{seed}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        create_smooth_image(seed).save(path)
        rows.append(f"{path.relative_to(root)},{path.parent.name},{seed // 6}")
    (root / "labels.csv").write_text("\n".join(rows))
    return root


@pytest.mark.parametrize("detect_near_duplicates", [True, False])
@pytest.mark.parametrize(
    ("source", "group"),
    [("images", r"^./(p\d+)_\d+"), ("images", r"p\d+"), ("labels.csv", "Patient (ID)"), ("labels.csv", r"p(\d+)_")],
)
def test_group_shares_one_split(patient_directory, monkeypatch, source, group, detect_near_duplicates):
    monkeypatch.setattr("oodlab.data.user_images.MAX_EAGER_FILE_COUNT", 0)
    splits = load_splits(patient_directory / source, group=group, detect_near_duplicates=detect_near_duplicates)
    assert [len(get_prefixes(split)) for split in splits] == [10, 3, 3, 4]
    assert [len(set(split.group_ids)) for split in splits] == [10, 3, 3, 4]
    assert [len(set(split.duplicate_ids)) for split in splits] == [60, 18, 18, 24]


@pytest.mark.parametrize(
    ("source", "group", "message"),
    [
        ("images", "p1(", "not a valid regular expression"),
        ("images", r"p1\d", "does not match a/p0_0.png"),
        ("images", "png", r"the 120 images form 1 group"),
        ("labels.csv", "hospital", "is not a column"),
    ],
)
def test_invalid_group_is_refused(patient_directory, source, group, message):
    with pytest.raises(OodlabError, match=message):
        load_splits(patient_directory / source, group=group)
