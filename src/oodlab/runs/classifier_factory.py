"""Builds the classifier that `model=` describes: a built-in network, a library's, or the user's own."""

from pathlib import Path
from typing import Any

from torch import nn

from oodlab.data.labeled_dataset import LabeledDataset
from oodlab.data.preprocessing import Preprocessing
from oodlab.errors import OodlabError
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier
from oodlab.models.conformance import check_conformance
from oodlab.models.hugging_face.loading import describe_network, load_transformers_model
from oodlab.models.library_models import LibraryModel, get_imagenet_classes, load_timm_model, load_torchvision_model
from oodlab.models.weights import load_classifier_weights
from oodlab.runs.config import ModelConfig, RunConfig

LIBRARIES = ("timm", "torchvision", "transformers")
UNTRAINED_PREPROCESSING = {"size": 32, "mean": 0.5, "std": 0.25}


def build_classifier(
    config: RunConfig,
    dataset: LabeledDataset,
    network: nn.Module | None,
    data_preprocessing: dict[str, Any],
    will_train: bool,
    is_trained: bool,
) -> Classifier:
    """A classifier that `will_train` takes the data's classes; any other must know its own.

    `network` replaces `model.target`. `data_preprocessing` holds the mean and std that the data itself implies.
    """
    model, overrides = config.model, config.model.get_preprocessing_arguments()
    weights_file = Path(config.weights) if config.weights else None
    if model.architecture == "transformers" and network is not None:  # `oodlab.evaluate` has read its processor
        architecture, classes = describe_network(network), model.classes
        defaults: dict[str, Any] = {}
    elif model.architecture in LIBRARIES:
        network, architecture, defaults, classes = _load_library_model(model, dataset, weights_file, will_train)
    else:
        is_custom = model.architecture == "custom"
        options = {"target": model.target, "arguments": model.options} if is_custom else model.options
        architecture = Architecture(model.architecture, options)
        classes = None if config.data.name == "folder" else dataset.classes  # other data has a well-known order
        size_is_known = dataset.size and not (is_trained and is_custom and not data_preprocessing)
        defaults = data_preprocessing | ({"size": dataset.size} if size_is_known else {})
        if is_trained and (
            missing := [f"model.{key}" for key in UNTRAINED_PREPROCESSING if key not in defaults | overrides]
        ):
            raise OodlabError(
                f"State the input that the model was trained on: {', '.join(missing)} (pixels run 0 to 1)."
            )
        defaults = UNTRAINED_PREPROCESSING | defaults

    preprocessing = Preprocessing.from_values(**{"channels": dataset.channels} | defaults | overrides)
    classes = dataset.classes if will_train else model.classes or _resolve_class_names(classes, dataset)
    if len(classes) < 2 and not model.cross_fit:
        raise OodlabError(
            f"A classifier needs at least two classes, and there is only '{classes[0]}'. One class is enough for "
            "`oodlab train data=folder model=dinov2`, which is the default model."
        )
    if network is None:
        network = architecture.build_network(len(classes), preprocessing.shape, trust_code=True)
    has_new_head = will_train and (model.architecture in (*LIBRARIES, "custom") or model.trainable == "head")
    resize_head = has_new_head or bool(weights_file)
    classifier = Classifier(network, preprocessing, classes, architecture, model.head, model.features, resize_head)
    if weights_file:
        load_classifier_weights(classifier, weights_file, model.weights_key, has_new_head)
    check_conformance(classifier)
    return classifier


def _load_library_model(
    model: ModelConfig, dataset: LabeledDataset, weights_file: Path | None, will_train: bool
) -> LibraryModel:
    if not model.name:
        raise OodlabError(f"Name the {model.architecture} model, as in model.name=resnet18.")
    download = model.pretrained and not weights_file
    if model.architecture == "transformers":
        has_own_inputs = None not in (model.size, model.mean, model.std)
        return load_transformers_model(model.name, download, will_train, model.options, not has_own_inputs)
    if model.architecture == "torchvision":
        return load_torchvision_model(model.name, download, model.options, model.size, weights_file)
    classes = dataset.classes if will_train else model.classes if weights_file else None  # None keeps the head
    return load_timm_model(model.name, download, len(classes) if classes else None, model.size, model.options)


def _resolve_class_names(classes: list[str] | None, dataset: LabeledDataset) -> list[str]:
    """Return the model's classes. ImageNet's are named by WordNet ID if the data's are."""
    if not classes:
        raise OodlabError("State the model's classes in output order: 'model.classes=[cat,dog]', or a file.")
    if len(classes) in (1000, 1001) and set(dataset.classes).isdisjoint(classes):
        wordnet_ids = get_imagenet_classes(as_wordnet_ids=True)
        if set(dataset.classes) <= set(wordnet_ids):
            return classes[:-1000] + wordnet_ids  # TensorFlow's MobileNets start with the class "background"
    return classes
