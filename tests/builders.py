"""Small classifiers and readers that several test files use."""

import json
import re

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

from oodlab.data.preprocessing import Preprocessing
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier
from oodlab.models.weights import load_weights

CIFAR_PREPROCESSING = Preprocessing.from_values(
    32, [125.3 / 255, 123.0 / 255, 113.9 / 255], [63.0 / 255, 62.1 / 255, 66.7 / 255]
)
SMALL_NETWORK_OPTIONS = {
    "mlp": {"widths": [32, 32]},
    "densenet": {"depth": 16, "growth": 4},
    "wide_resnet": {"depth": 10, "widen": 1},
}


def build_classifier(name="densenet", seed=0, classes=5):
    """Untrained, but with batch norms as varied as trained ones: negative, zero and tiny scales included."""
    torch.manual_seed(seed)
    architecture = Architecture(name, SMALL_NETWORK_OPTIONS.get(name, {}))
    network = architecture.build_network(classes, CIFAR_PREPROCESSING.shape)
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data.normal_(0.5, 0.5)[:3] = torch.tensor([0, 1e-20, -1e-7])
            norm.bias.data.normal_(0, 0.3)
            norm.running_mean.normal_(0, 0.3)
            norm.running_var.uniform_(0.5, 2)
    return Classifier(network, CIFAR_PREPROCESSING, [f"class {i}" for i in range(classes)], architecture).eval()


def wrap_network(network, classes=5, **names):
    return Classifier(network, CIFAR_PREPROCESSING, [str(i) for i in range(classes)], Architecture("custom"), **names)


def load_odin_densenet(real_data):
    network = Architecture("densenet").build_network(10, CIFAR_PREPROCESSING.shape)
    load_weights(network, real_data / "weights" / "densenet_cifar10.safetensors")
    return wrap_network(network, 10).eval()


def create_pixels(count=6, seed=1):
    return torch.rand(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))


def find_documented_files(page):
    """Return each code block that names a file, whole, as a reader would paste it."""
    return {name: text for text, name in re.findall(r"```\w+\n((?:# @package \S+\n)?# (\S+)\n.*?)```", page, re.S)}


def read_results(run, task="ood"):
    table = pd.read_csv(run / "results.csv")
    return table[table["task"] == task].set_index(["detector", "set"])


def read_scores(run):
    return pd.read_parquet(run / "scores.parquet")


def read_wandb_runs(directory):
    """What each offline W&B run under a directory would upload, read back from its own log."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = []
    for path in sorted(directory.rglob("offline-run-*/*.wandb")):
        records = [Record.FromString(payload) for payload in _iterate_leveldb_records(path.read_bytes())]
        start = next(record.run for record in records if record.HasField("run"))
        history = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        runs.append(
            {
                "id": start.run_id,
                "group": start.run_group,
                "config": {item.key: json.loads(item.value_json) for item in start.config.update},
                "history": history,
                "last": {key: value for row in history for key, value in row.items()},
                "exit_code": next(record.exit.exit_code for record in records if record.HasField("exit")),
            }
        )
    return runs


def _iterate_leveldb_records(content, header=7, block=32768):
    position, payload = header, b""
    while position + header <= len(content):
        if (left := block - position % block) < header:
            position += left
            continue
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        payload += content[position + header : position + header + length]
        position += header + length
        if kind in (1, 4):  # whole, or a last part
            yield payload
            payload = b""


class TinyNet(nn.Module):
    """A user's own network."""

    def __init__(self, outputs=3):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.last = nn.Linear(8, outputs)

    def forward(self, x):
        return self.last(self.body(x))


CLASS_COLORS = {"=red": (200, 40, 40), "green <b>": (40, 200, 40), "blé": (40, 40, 200)}


def write_color_dataset(root, count=50, seed=0):
    """Three classes of noisy, tinted images of many sizes. Returns each file's class."""
    rng, files = np.random.default_rng(seed), {}
    for name, color in CLASS_COLORS.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            image = rng.normal(color + rng.normal(0, 15, 3), 20, (*rng.integers(20, 50, 2), 3))
            files[path := root / name / f"{index:02}.png"] = name
            Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(path)
    return files


def write_tinted_images(directory, color, count, seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for index in range(count):
        pixels = rng.normal(color + rng.normal(0, 15, 3), 20, (32, 32, 3)).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{seed}_{index}.png")
    return directory


def create_smooth_image(seed, size=32):
    """An upscaled 8 × 8 random image. The same seed at another size gives a resized copy."""
    pixels = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC)


def write_smooth_dataset(root, seeds, size=32, with_copies=False):
    """Write CLASS/SEED_*. The class is the seed's parity, which the image does not reveal: chance accuracy is 50%."""
    for seed in seeds:
        (class_directory := root / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        (image := create_smooth_image(seed, size)).save(class_directory / f"{seed}_.png")
        if with_copies:
            image.save(class_directory / f"{seed}_encoded.jpg", quality=75)
            image.resize((size * 3 // 4,) * 2).save(class_directory / f"{seed}_resized.jpg", quality=85)
    return root
