"""Support for users' classes from the `lightning` package.

`lightning.pytorch` and `pytorch_lightning` are copies of one code base, but each `Trainer` rejects the other's classes.
"""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

PACKAGE_ALIASES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def is_lightning_instance(value: object, base: type) -> bool:
    """Like `isinstance(value, base)` for a `pytorch_lightning` class, but also true for its `lightning` copy."""
    return base in map(_get_equivalent_class, type(value).__mro__)


@contextmanager
def use_pytorch_lightning(objects: Iterable[object]) -> Iterator[None]:
    """Within the block, objects of `lightning` classes or their subclasses derive from `pytorch_lightning` instead."""
    with ExitStack() as stack:
        for value in objects:
            if (equivalent := _get_equivalent_class(type(value))) is not type(value):
                stack.callback(setattr, value, "__class__", type(value))
                value.__class__ = equivalent
            for cls in reversed(type(value).__mro__):
                bases = tuple(map(_get_equivalent_class, cls.__bases__))
                if bases != cls.__bases__ and _get_equivalent_class(cls) is cls:
                    stack.callback(setattr, cls, "__bases__", cls.__bases__)
                    cls.__bases__ = bases
        yield


def _get_equivalent_class(cls: type) -> type:
    for package, alias in PACKAGE_ALIASES.items():
        if cls.__module__.startswith(f"{package}."):
            return getattr(importlib.import_module(cls.__module__.replace(package, alias, 1)), cls.__name__)
    return cls
