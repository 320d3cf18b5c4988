"""OOD detectors, one method per file. A higher score always means more in-distribution (ID).

Shapes in docstrings: N images, C classes, D features. f(x) is the logits, z the features and ŷ the predicted class.
"""

from oodlab.detectors.abnormality import Abnormality
from oodlab.detectors.ash import ASH
from oodlab.detectors.auto.detector import Auto
from oodlab.detectors.base import Detector, Evidence, GradientStep
from oodlab.detectors.energy import Energy
from oodlab.detectors.entropy import Entropy
from oodlab.detectors.fdbd import FDBD
from oodlab.detectors.fitted import FitData, FittedDetector, Needs
from oodlab.detectors.gen import GEN
from oodlab.detectors.kernel_ensemble.detector import KernelEnsemble
from oodlab.detectors.knn import KNN
from oodlab.detectors.mahalanobis import Mahalanobis
from oodlab.detectors.max_logit import MaxLogit
from oodlab.detectors.msp import MaxSoftmax
from oodlab.detectors.nci import NCI
from oodlab.detectors.nnguide import NNGuide
from oodlab.detectors.odin import Odin
from oodlab.detectors.pytorch_ood import PytorchOod
from oodlab.detectors.react import ReAct
from oodlab.detectors.relative_mahalanobis import RelativeMahalanobis
from oodlab.detectors.scale import SCALE
from oodlab.detectors.vim import ViM

DEFAULT_GUARD_DETECTOR = "auto"
BUILT_IN: dict[str, type[Detector]] = {
    "msp": MaxSoftmax,
    "odin": Odin,
    "abnormality": Abnormality,
    "max_logit": MaxLogit,
    "energy": Energy,
    "entropy": Entropy,
    "gen": GEN,
    "mahalanobis": Mahalanobis,
    "relative_mahalanobis": RelativeMahalanobis,
    "knn": KNN,
    "nnguide": NNGuide,
    "vim": ViM,
    "react": ReAct,
    "ash": ASH,
    "scale": SCALE,
    "fdbd": FDBD,
    "nci": NCI,
    "auto": Auto,
    "kernel_ensemble": KernelEnsemble,
    "pytorch_ood": PytorchOod,
}

__all__ = [
    "ASH",
    "BUILT_IN",
    "DEFAULT_GUARD_DETECTOR",
    "FDBD",
    "GEN",
    "KNN",
    "NCI",
    "SCALE",
    "Abnormality",
    "Auto",
    "Detector",
    "Energy",
    "Entropy",
    "Evidence",
    "FitData",
    "FittedDetector",
    "GradientStep",
    "KernelEnsemble",
    "Mahalanobis",
    "MaxLogit",
    "MaxSoftmax",
    "NNGuide",
    "Needs",
    "Odin",
    "PytorchOod",
    "ReAct",
    "RelativeMahalanobis",
    "ViM",
]
