"""The networks and images shared by oodlab and its baselines."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from oodlab.data.builtin.sources import get_default_data_directory
from oodlab.data.io.arrays import read_npz
from oodlab.data.preprocessing import Preprocessing
from oodlab.detectors import MaxSoftmax
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier
from oodlab.models.weights import load_weights
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.guard import Guard

DATA_DIRECTORY = get_default_data_directory()
DENSENET_WEIGHTS = DATA_DIRECTORY / "weights" / "densenet_cifar10.safetensors"
CIFAR_PREPROCESSING = Preprocessing.from_values(
    32, [125.3 / 255, 123.0 / 255, 113.9 / 255], [63.0 / 255, 62.1 / 255, 66.7 / 255]
)
IMAGENET_PREPROCESSING = Preprocessing.from_values(
    224, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225], crop_fraction=0.875
)


class Workload(NamedTuple):
    title: str
    architecture: Architecture
    preprocessing: Preprocessing
    image_count: int  # about two seconds of the baseline's MSP


WORKLOADS = {
    "densenet": Workload("DenseNet-BC-100", Architecture("densenet"), CIFAR_PREPROCESSING, 512),
    "resnet18": Workload("ResNet-18", Architecture("resnet18"), CIFAR_PREPROCESSING, 384),
    "wrn": Workload("WRN-40-4", Architecture("wide_resnet", {"depth": 40, "widen": 4}), CIFAR_PREPROCESSING, 128),
    "resnet50": Workload("ResNet-50", Architecture("timm", {"name": "resnet50"}), IMAGENET_PREPROCESSING, 32),
    "vit": Workload("ViT-S/16", Architecture("timm", {"name": "vit_small_patch16_224"}), IMAGENET_PREPROCESSING, 32),
    "mobilenet": Workload(
        "MobileNetV3-Large", Architecture("timm", {"name": "mobilenetv3_large_100"}), IMAGENET_PREPROCESSING, 256
    ),
}


@cache
def load_classifier(name: str) -> Classifier:
    """DenseNet gets the ODIN authors' weights. The others get seeded random weights, which does not affect timing."""
    model = build_untrained_classifier(WORKLOADS[name].architecture, WORKLOADS[name].preprocessing)
    if name == "densenet":
        load_weights(model.network, DENSENET_WEIGHTS)
    return model


def build_untrained_classifier(architecture: Architecture, preprocessing: Preprocessing) -> Classifier:
    torch.manual_seed(0)
    network = architecture.build_network(10, preprocessing.shape)
    return Classifier(network, preprocessing, list("0123456789"), architecture).eval()


def build_msp_guard(model: Classifier) -> Guard:
    return Guard(model, "msp", MaxSoftmax(), Calibration.fit(np.linspace(0, 1, 500), 0.95))


@cache
def load_pixels(
    count: int, preprocessing: Preprocessing = CIFAR_PREPROCESSING, file: str = "cifar10/test"
) -> torch.Tensor:
    return (
        read_npz(DATA_DIRECTORY / f"{file}.npz", count).build_image_set(file, preprocessing).read_pixels().contiguous()
    )
