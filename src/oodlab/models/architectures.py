"""Network architectures by name, as configs select them and saved models record them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from oodlab.errors import OodlabError, require_choice, summarize_error
from oodlab.imports import import_object
from oodlab.models.hugging_face.networks import build_transformers_network
from oodlab.models.networks.densenet import DenseNet
from oodlab.models.networks.mlp import MLP
from oodlab.models.networks.quick_net import QuickNet
from oodlab.models.networks.wide_resnet import WideResNet

ImageShape = tuple[int, int, int]


def build_small_resnet18(class_count: int, shape: ImageShape) -> nn.Module:
    """Return torchvision's ResNet-18 with a stem for 32 × 32 images: 3 × 3, stride 1, no pooling."""
    from torchvision.models import resnet18

    network = resnet18(num_classes=class_count)
    network.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
    return network


def build_timm_network(class_count: int, shape: ImageShape, name: str, **options: Any) -> nn.Module:
    import timm

    # The name and options may come from a file, so they must not make timm fetch or load anything.
    if ":" in name or not timm.is_model(name):
        raise ValueError("timm has no such model")
    return timm.create_model(name, False, None, None, None, num_classes=class_count, **options)


def build_torchvision_network(class_count: int, shape: ImageShape, name: str, **options: Any) -> nn.Module:
    from torchvision.models import get_model

    if any(key.startswith(("weights", "pretrained")) for key in options):
        raise ValueError("options cannot name weights")
    if name.startswith("vit_"):  # these two families fix their input size at construction
        options = {"image_size": shape[1]} | options
    elif name.startswith("maxvit_"):
        options = {"input_size": shape[1:]} | options
    return get_model(name, weights=None, **options)


BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "mlp": lambda class_count, shape, **options: MLP(class_count, math.prod(shape), **options),
    "densenet": lambda class_count, shape, **options: DenseNet(class_count, shape[0], **options),
    "wide_resnet": lambda class_count, shape, **options: WideResNet(class_count, shape[0], **options),
    "quick_net": lambda class_count, shape, **options: QuickNet(class_count, shape[0], **options),
    "resnet18": build_small_resnet18,
    "timm": build_timm_network,
    "torchvision": build_torchvision_network,
    "transformers": build_transformers_network,
}


@dataclass(frozen=True)
class Architecture:
    """The JSON-serializable description of a network: a key of `BUILDERS` or "custom", and the builder's `options`."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def build_network(self, class_count: int, shape: ImageShape, trust_code: bool = False) -> nn.Module:
        """Return an untrained network for images of `shape`. "custom" calls the option `target` with `arguments`."""
        require_choice("architecture", self.name, [*BUILDERS, "custom"])
        try:
            if self.name != "custom":
                return BUILDERS[self.name](class_count, shape, **self.options)
            if not self.options["target"]:
                raise OodlabError("model.target is not set. Name the network's class or factory: package.module.Name")
            network = _build_node({"_target_": self.options["target"], **self.options["arguments"]}, trust_code)
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise OodlabError(f"Cannot build {self.name} with {self.options}: {summarize_error(error)}") from error
        if not isinstance(network, nn.Module):
            raise OodlabError(f"{self.options['target']} returned a {type(network).__name__}, not a torch.nn.Module.")
        return network


def _build_node(value: Any, trust_code: bool) -> Any:
    """Resolve Hydra's `_target_`, `_args_` and `_partial_` keys. Loading a guard must not import Hydra."""
    if isinstance(value, list):
        return [_build_node(item, trust_code) for item in value]
    if not isinstance(value, dict):
        return value
    arguments = {key: _build_node(item, trust_code) for key, item in value.items()}
    if "_target_" not in arguments:
        return arguments
    target, is_partial = import_object(arguments.pop("_target_"), trust_code), arguments.pop("_partial_", False)
    factory = partial(target, *arguments.pop("_args_", []), **arguments)
    return factory if is_partial else factory()
