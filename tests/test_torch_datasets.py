"""Labels of torch data sets and loaders. Every pixel of an image equals its index, which identifies the image."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torchvision.datasets import ImageFolder

from oodlab.data.io.python_inputs import collect_images, collect_labeled_images
from oodlab.data.preprocessing import Preprocessing
from oodlab.errors import OodlabError

PREPROCESSING = Preprocessing.from_values(8, 0, 1, channels=1)
MODEL_CLASSES = ["dog", "eel", "cat"]
IMAGES = torch.arange(6, dtype=torch.uint8).view(6, 1, 1, 1).repeat(1, 1, 8, 8)
NAMES = ["cat", "dog", "eel"] * 2
ALPHABETICAL_LABELS, MODEL_LABELS = torch.tensor([0, 1, 2] * 2), torch.tensor([2, 0, 1] * 2)
EXPECTED = list(enumerate(NAMES))


class ListDataset(Dataset):
    def __init__(self, samples, **attributes):
        self.samples = list(samples)
        vars(self).update(attributes)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Wrapper(Dataset):
    def __init__(self, base, get_sample):
        self.base, self.get_sample = base, get_sample

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        return self.get_sample(self.base, index)

    def __getattr__(self, name):
        return getattr(self.base, name)


class Stream(IterableDataset):
    classes = ("cat", "dog", "eel")

    def __iter__(self):
        return zip(IMAGES, ALPHABETICAL_LABELS, strict=True)


def read_samples(data, classes=MODEL_CLASSES):
    arrays = collect_labeled_images(data, classes, PREPROCESSING)
    return sorted(
        (int(image.max()), arrays.classes[label]) for image, label in zip(arrays.images, arrays.labels, strict=True)
    )


@pytest.fixture
def image_folder(tmp_path):
    for index, name in EXPECTED:
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("L", (8, 8), index).save(tmp_path / name / f"{index}.png")
    return ImageFolder(tmp_path)


@pytest.mark.parametrize(
    ("options", "indices"),
    [
        ({"batch_size": 4, "shuffle": True}, range(6)),
        ({"batch_size": 4, "drop_last": True}, range(4)),
        ({"batch_size": 2, "sampler": SubsetRandomSampler([5, 1, 3])}, [1, 3, 5]),
        ({"sampler": WeightedRandomSampler([0, 1, 0, 0, 1, 0], 50)}, [1, 4]),
        ({"batch_sampler": [[4, 0], [2]]}, [0, 2, 4]),
        ({"batch_size": None, "sampler": [3, 4]}, [3, 4]),
        ({"batch_size": None, "sampler": BatchSampler([1, 2, 5], 2, False)}, [1, 2, 5]),
    ],
)
def test_loader_sampler_selects_images(options, indices):
    loader, rng_state = DataLoader(TensorDataset(IMAGES, MODEL_LABELS), **options), torch.get_rng_state()
    assert read_samples(loader) == [EXPECTED[index] for index in indices]
    assert torch.get_rng_state().equal(rng_state)
    assert [image.max() for image in collect_images(loader, PREPROCESSING)] == list(indices)


@pytest.mark.parametrize(
    "collate",
    [
        lambda batch: ([image for image, _ in batch], torch.tensor([[2, 0, 1][label] for _, label in batch])),
        lambda batch: {"pixel_values": [image for image, _ in batch], "labels": [label for _, label in batch], "n": 1},
        lambda batch: batch,
    ],
)
def test_custom_collate_function_is_applied(image_folder, collate):
    assert read_samples(DataLoader(image_folder, 2, collate_fn=collate)) == EXPECTED


@pytest.mark.parametrize(
    "attributes",
    [
        {"classes": ["cat", "dog", "eel"]},
        {"classes": pd.Series(NAMES).unique()},
        {"classes": ["eel", "dog", "cat"], "class_to_idx": {"eel": 2, "dog": 1, "cat": 0}},
        {"classes": ["cat", "dog", "eel"], "class_to_idx": {"n01": 0, "n02": 1, "n03": 2}},
        {"classes": [("tabby", "cat"), ("dog", "hound"), ("eel",)]},
        {"classes": ["0 - cat", "1 - dog", "2 - eel"]},
        {"classes": 3, "id2label": {"0": "cat", "1": "dog", "2": "eel"}},
        {"features": {"image": None, "label": SimpleNamespace(names=["cat", "dog", "eel"])}},
    ],
)
def test_dataset_mapping_names_labels(attributes):
    dataset = ListDataset(zip(IMAGES, ALPHABETICAL_LABELS, strict=True), **attributes)
    assert read_samples(dataset) == read_samples(DataLoader(Subset(dataset, range(6)))) == EXPECTED


@pytest.mark.parametrize(
    "get_sample",
    [
        lambda base, index: base[5 - index],
        lambda base, index: dict(zip(["img", "target"], base[index], strict=True)),
        lambda base, index: (base[index][0], [2, 0, 1][base[index][1]]),
        lambda base, index: (base.loader(base.samples[index][0]), base.targets[index]),
    ],
    ids=["reordered", "dict", "remapped", "bypassed"],
)
def test_mapping_is_traced_through_wrapper(image_folder, get_sample):
    wrapper = Wrapper(image_folder, get_sample)
    assert read_samples(wrapper) == EXPECTED
    assert wrapper.base is image_folder


def test_untraceable_wrapper_is_rejected(image_folder):
    wrapper = Wrapper(image_folder, lambda base, index: (IMAGES[index], MODEL_LABELS[index]))
    with pytest.raises(OodlabError, match="Give it a `classes` attribute"):
        read_samples(wrapper)
    wrapper.classes = MODEL_CLASSES
    assert read_samples(wrapper) == EXPECTED


def test_concatenated_datasets_keep_their_own_mappings():
    first = ListDataset(zip(IMAGES[:2], [0, 1], strict=True), classes=["cat", "dog"])
    second = ListDataset(zip(IMAGES[2:4], [0, 1], strict=True), classes=["eel", "cat"])
    assert read_samples(Subset(ConcatDataset([first, second]), [3, 0, 2])) == [(0, "cat"), (2, "eel"), (3, "cat")]


def test_iterable_datasets():
    assert read_samples(Stream()) == read_samples(DataLoader(ChainDataset([Stream()]), 4)) == EXPECTED


def test_target_transform(image_folder):
    image_folder.target_transform = lambda label: torch.eye(3)[label]
    assert read_samples(image_folder) == EXPECTED
    image_folder.target_transform = transform = [2, 0, 1].__getitem__
    assert read_samples(image_folder) == EXPECTED and image_folder.target_transform is transform
    image_folder.target_transform = lambda label: int(label == 2)
    assert [name for _, name in read_samples(image_folder, ["pet", "fish"])] == ["pet", "pet", "fish"] * 2
    image_folder.target_transform, image_folder.classes = lambda label: 2 - label, ["eel", "dog", "cat"]
    assert read_samples(image_folder) == EXPECTED


@pytest.mark.parametrize(
    "build_sample",
    [
        lambda image, label: {"image": image, "label": label},
        lambda image, label: {"id": 7, "labels": label, "pixel_values": image},
        lambda image, label: (image, label, "path.png"),
    ],
)
def test_sample_formats(build_sample):
    dataset = ListDataset(map(build_sample, IMAGES, MODEL_LABELS, strict=True))
    assert read_samples(dataset) == EXPECTED
    assert [image.max() for image in collect_images(dataset, PREPROCESSING)] == list(range(6))


@pytest.mark.parametrize(
    "labels",
    [
        MODEL_LABELS.numpy()[:, None],
        MODEL_LABELS.float()[:, None],
        np.eye(3)[MODEL_LABELS],
        torch.eye(3, dtype=torch.bool)[MODEL_LABELS],
        np.array(NAMES)[:, None],
        pd.Series(NAMES, index=range(6, 0, -1)),
    ],
)
def test_label_formats(labels):
    assert read_samples((IMAGES, labels)) == EXPECTED


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, np.ones((6, 3))), r"shape \(3,\)"),
        ((IMAGES, np.eye(2)[[0, 1] * 3]), r"shape \(2,\), but there are 3 classes"),
        ((IMAGES, [0.7] * 6), "value 0.7"),
        ((IMAGES, [-1] * 6), "label -1, but the class indices are 0 to 2"),
        ((IMAGES, [0] * 5), "equal length"),
        (ListDataset([{"scan": IMAGES[0], "label": 0}]), r"dict sample has no image: its keys are \['scan', 'label'\]"),
        (IMAGES, r"must be \(image, label\) or a dict"),
    ],
)
def test_invalid_samples_are_rejected(data, message):
    with pytest.raises(OodlabError, match=message):
        read_samples(data)
