"""Training on CIFAR-10, against a plain PyTorch loop. Call each function in a separate process."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import oodlab
from benchmarks.timing import get_device, get_trainer_override
from benchmarks.workloads import WORKLOADS
from oodlab.cli.process_settings import flush_denormals, keep_freed_memory
from oodlab.data.builtin.sources import get_default_data_directory

BATCH_SIZES = {"densenet": 64, "resnet18": 128}  # as in their recipes
GPU_WORKER_COUNT = 8
TRAINING_ONLY = ("detectors=[msp]", "ood.test=[]", "cache.max_gb=0")


class Cifar10(Dataset):
    """torchvision's data set and transforms, reading the prepared .npz file."""

    def __init__(self) -> None:
        with np.load(get_default_data_directory() / "cifar10" / "train.npz") as file:
            self.images, self.labels = file["images"], file["labels"].tolist()
        augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize(0.47, 0.25)])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def measure_baseline_throughput(model: str, step_count: int, precision: str) -> float:
    """Return images per second, in channels-last format and the Lightning `precision`."""
    device, is_gpu = get_device(), get_device().type == "cuda"
    network = WORKLOADS[model].architecture.build_network(10, (3, 32, 32)).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=1e-4, nesterov=True)
    loader = DataLoader(Cifar10(), BATCH_SIZES[model], True, num_workers=GPU_WORKER_COUNT * is_gpu, pin_memory=is_gpu)

    def train() -> None:
        for images, labels in islice(loader, step_count):
            optimizer.zero_grad()
            images = images.to(device, memory_format=torch.channels_last, non_blocking=True)
            with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16-mixed"):
                loss = F.cross_entropy(network(images), labels.to(device, non_blocking=True))
            loss.backward()
            optimizer.step()

    return BATCH_SIZES[model] * _measure_step_rate(train, step_count)


def measure_oodlab_throughput(model: str, step_count: int, precision: str) -> float:
    """Return images per second for `oodlab train data=cifar10 model=MODEL`, with the CLI's process settings."""
    one_short_epoch = (f"limit={BATCH_SIZES[model] * step_count}", "trainer.max_epochs=1")
    overrides = ("data=cifar10", f"model={model}", get_trainer_override(), f"trainer.precision={precision}")
    keep_freed_memory()
    with TemporaryDirectory() as run_directory, flush_denormals():
        train = partial(oodlab.run, "train", *overrides, *one_short_epoch, *TRAINING_ONLY, out=run_directory)
        return BATCH_SIZES[model] * _measure_step_rate(train, step_count)


def run_fast_recipe() -> tuple[float, float]:
    """Return the duration of `train.py experiment=cifar10_fast` in seconds, and its test accuracy in percent."""
    script = Path(__file__).parent.parent / "train.py"
    with TemporaryDirectory() as run_directory:
        overrides = (
            "experiment=cifar10_fast",
            get_trainer_override(),
            *TRAINING_ONLY,
            f"hydra.run.dir='{run_directory}'",
        )
        start = time.perf_counter()
        subprocess.run([sys.executable, script, *overrides], check=True, stdout=subprocess.DEVNULL)
        seconds, scores = time.perf_counter() - start, pd.read_parquet(Path(run_directory, "scores.parquet"))
    return seconds, 100 * float((scores.label == scores.prediction).mean())


class _LastStep(BaseException):
    """Ends a run before its test."""


def _measure_step_rate(train: Callable[[], object], step_count: int) -> float:
    """Return optimizer steps per second, with loading, augmentation and logging. The first quarter is a warm-up."""
    times: list[float] = []

    def record_step(*_: object) -> None:
        if len(times) + 1 in (step_count // 4, step_count) and get_device().type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        if len(times) == step_count:
            raise _LastStep

    with register_optimizer_step_post_hook(record_step), suppress(_LastStep):
        train()
    return (step_count - step_count // 4) / (times[-1] - times[step_count // 4 - 1])
