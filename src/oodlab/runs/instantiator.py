"""Builds objects from `_target_` nodes with Hydra, restricted to a whitelist of exact names."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import pytorch_lightning.callbacks
import pytorch_lightning.loggers
import pytorch_lightning.profilers
import torch
from hydra.errors import InstantiationException
from hydra.utils import execution_whitelist, instantiate

from oodlab.detectors import BUILT_IN
from oodlab.errors import OodlabError, summarize_error
from oodlab.imports import add_working_directory_to_path, require_trust
from oodlab.schema import Node
from oodlab.training.lightning_compatibility import is_lightning_instance


@dataclass(frozen=True)
class Instantiator:
    """A callable that builds a node. Targets that come from a stored config require `trust_code`, unless built in.

    Attributes:
        trusted_targets: The names that the user's own command line and config files contain.
    """

    trusted_targets: frozenset[str] = frozenset()
    trust_code: bool = False

    def __call__(self, key: str, node: Node, *arguments: Any, expected: type = object, **defaults: Any) -> Any:
        """Call the target of `node`, the config value at `key`, with `arguments` and the node's keyword arguments.

        Each of `defaults` is passed if the target has such a parameter and the node does not set it.
        """
        if "_target_" not in node:
            raise OodlabError(f"{key} has no _target_. Add +{key}._target_=, or list it in its config group.")
        targets = list(find_targets(node))
        for target in targets:
            require_trust(target, self.is_trusted(target))
        add_working_directory_to_path()
        try:
            with execution_whitelist(targets, reset=True):
                factory = instantiate(escape_interpolations(node), _partial_=True, _convert_="all")
            if node.get("_partial_") and not arguments and not isinstance(factory.func, type):  # a loss function
                return partial(factory.func, *factory.args, **factory.keywords)
            parameters = inspect.signature(factory.func).parameters
            unset = {name: value for name, value in defaults.items() if name in parameters and node.get(name) is None}
            instance = factory.func(*factory.args, *arguments, **factory.keywords | unset)
        except InstantiationException as error:
            raise OodlabError(f"Cannot instantiate {key}: {summarize_error(error.__cause__ or error)}") from error
        except (TypeError, ValueError) as error:
            raise OodlabError(f"Cannot instantiate {key}: {summarize_error(error)}") from error
        if not is_lightning_instance(instance, expected):
            raise OodlabError(
                f"{key} must be a {expected.__name__}, but {node['_target_']} is a {type(instance).__name__}."
            )
        return instance

    def is_trusted(self, target: str) -> bool:
        return self.trust_code or target in self.trusted_targets or target in _get_builtin_targets()


def find_targets(value: Any, keys: tuple[str, ...] = ("_target_",)) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (str(value[key]) for key in keys if value.get(key))
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find_targets(item, keys)


def escape_interpolations(value: Any) -> Any:
    """Return resolved config values in a form that OmegaConf reads back unchanged, even if they contain `${`."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@cache
def _get_builtin_targets() -> frozenset[str]:
    """Exact class names: a pattern such as `torch.*` would also admit `torch.load`."""
    lightning = pytorch_lightning
    base_classes = {
        torch.optim: torch.optim.Optimizer,
        torch.optim.lr_scheduler: torch.optim.lr_scheduler.LRScheduler,
        torch.nn: torch.nn.Module,
        lightning.callbacks: lightning.Callback,
        lightning.loggers: lightning.loggers.Logger,
        lightning.profilers: lightning.profilers.Profiler,
    }
    names = {
        f"{module.__name__}.{name}"
        for module, base in base_classes.items()
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base)
    }
    names |= {name.replace("pytorch_lightning.", "lightning.pytorch.") for name in names}
    names |= {f"oodlab.detectors.{detector.__name__}" for detector in BUILT_IN.values()}
    return frozenset({*names, "oodlab.runs.loggers.FaultTolerantWandbLogger"})
