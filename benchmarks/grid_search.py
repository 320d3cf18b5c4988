"""ODIN's 210-point grid search on DenseNet-BC-100, by pytorch-ood's GridSearch and by oodlab."""

import numpy as np
import torch
from pytorch_ood.detector import ODIN
from pytorch_ood.utils import GridSearch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import get_device
from benchmarks.workloads import load_classifier, load_pixels
from oodlab.data.image_set import ImageSet
from oodlab.detectors import Odin
from oodlab.evaluation.detector_evaluator import DetectorEvaluator
from oodlab.evaluation.tuning import search_grid

SETS = ("cifar10/test", "places/val")
BASELINE_BATCH_SIZE = 16


class WithFloat64Logits(torch.nn.Module):
    """Prevents the baseline's softmax from saturating at T = 1, which changes its AUROC by several points."""

    def __init__(self) -> None:
        super().__init__()
        self.classifier = load_classifier("densenet")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(x).double()


def run_baseline(set_size: int) -> np.ndarray:
    labels = torch.tensor([0, -1]).repeat_interleave(set_size)
    loader = DataLoader(
        TensorDataset(torch.cat([load_pixels(set_size, file=name) for name in SETS]), labels), BASELINE_BATCH_SIZE
    )
    search_space = {"temperature": Odin.grid["temperature"], "eps": Odin.grid["epsilon"]}
    grid = GridSearch(ODIN(WithFloat64Logits()), None, loader, search_space, device=str(get_device()))
    grid.run()
    return 100 * np.array([point["score"] for point in grid.results_])


def run_oodlab(set_size: int, exhaustive: bool) -> np.ndarray:
    id_images, ood_images = (
        ImageSet.from_array(name, load_pixels(set_size, file=name).permute(0, 2, 3, 1).numpy()) for name in SETS
    )
    evaluator = DetectorEvaluator(load_classifier("densenet"), id_images, [ood_images], device=get_device())
    return search_grid(Odin(), Odin.grid, evaluator.compute_mean_metrics, "auroc", exhaustive)["auroc"]
