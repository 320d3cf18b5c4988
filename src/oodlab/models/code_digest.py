"""A hash of an object's state and of the code that it can run, to detect edits between runs."""

import dis
import hashlib
import sys
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

MAX_OBJECT_COUNT = 5_000_000
PLATFORM_PACKAGES = ("numpy", "oodlab", "torch")  # identified by name alone, like the standard library
SCALAR_TYPES = (type(None), bool, int, float, complex, str, type(...))


def compute_code_digest(root: object) -> str:
    """Return a SHA-256 digest of everything that is reachable from `root`.

    That is attributes, tensors and classes, and for each user function its bytecode, defaults, closure, and the globals
    and modules that it names. An installed package contributes a hash of its source files. The digest does not depend
    on the process, file paths, line numbers or comments. Past `MAX_OBJECT_COUNT` it is random, and so matches no other.
    """
    digest, pending = hashlib.sha256(), [root]
    visited: dict[int, tuple[int, object]] = {}  # the reference keeps a temporary object's id from being reused
    for _ in range(MAX_OBJECT_COUNT):
        if not pending:
            return digest.hexdigest()
        value = pending.pop()
        if type(value) in SCALAR_TYPES:
            digest.update(f"{value!r},".encode())
        elif type(value) in (bytes, memoryview):
            digest.update(hashlib.sha256(value).digest())  # type: ignore[arg-type]
        elif id(value) in visited:
            digest.update(f"#{visited[id(value)][0]},".encode())
        else:
            if type(value) not in (tuple, frozenset, CodeType):  # the compiler may or may not merge equal constants
                visited[id(value)] = len(visited), value
            children = _list_children(value)
            digest.update(f"{type(value).__name__}({len(children)}),".encode())
            pending += children
    return uuid.uuid4().hex


@cache
def hash_package_source(directory: Path) -> str:
    """Return a SHA-256 digest of the Python files under `directory`, or of that file if it is one."""
    paths = sorted(directory.rglob("*.py")) if directory.is_dir() else [directory]
    return hashlib.sha256(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths)).hexdigest()


def _list_children(value: Any) -> list[object]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (dict, OrderedDict, MappingProxyType):
        return [part for item in value.items() for part in item]
    if type(value) in (set, frozenset):
        return sorted(value, key=repr)
    match value:
        case torch.Tensor(layout=torch.strided, is_quantized=False, is_meta=False):
            content = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
            return [str(value.dtype), tuple(value.shape), content]
        case np.ndarray() if not value.dtype.hasobject:
            return [str(value.dtype), value.shape, np.ravel(np.asarray(value)).view(np.uint8).data]
        case torch.jit.ScriptModule():  # its code and weights are held in C++
            return [value.save_to_buffer()]
        case type():
            return _list_class_children(value)
        case FunctionType():
            return _list_function_children(value)
        case ModuleType():
            library_id = _identify_library(value.__name__)
            return [value.__name__, library_id or {k: v for k, v in vars(value).items() if not k.startswith("__")}]
        case CodeType():
            signature = (value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_freevars)
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, signature]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset]
        case CellType():
            return [] if value == CellType() else [value.cell_contents]
    return [type(value), _get_object_state(value)]


def _get_object_state(value: Any) -> object:
    """Return what pickle would store, or else the instance's attributes."""
    attributes = getattr(value, "__dict__", None)
    with suppress(Exception):  # an object that cannot be pickled may raise anything
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):  # pickled by name, as is a function under `functools.cache`
            return reduced, attributes
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return attributes


def _list_class_children(cls: type) -> list[object]:
    members = {name: member for name, member in vars(cls).items() if not name.startswith("__annotat")}
    if library_id := _identify_library(cls.__module__):
        patches = {name: member for name, member in members.items() if _is_user_function(member)}
        return [cls.__module__, cls.__qualname__, library_id, cls.__bases__, patches]
    # The interpreter adds dunder data, such as `__firstlineno__` and `__slotnames__`.
    members = {name: member for name, member in members.items() if not name.startswith("__") or callable(member)}
    return [cls.__qualname__, cls.__bases__, members]


def _list_function_children(function: FunctionType) -> list[object]:
    namespace = function.__globals__
    if library_id := _identify_library(namespace.get("__name__")):  # its closure may hold a decorated user function
        return [function.__qualname__, library_id, function.__closure__]
    references = list(_iterate_references(function.__code__, namespace))
    defaults = (function.__defaults__, function.__kwdefaults__)
    return [function.__code__, defaults, function.__closure__, vars(function), references]


def _iterate_references(code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
    """Yield the globals that `code` reads and the loaded modules that it imports, including from nested functions."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield namespace if instruction.argval == "globals" else namespace.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            relative_name = "." * instructions[index - 2].argval + instruction.argval
            with suppress(ImportError):
                yield sys.modules.get(resolve_name(relative_name, namespace.get("__package__")))
        elif isinstance(instruction.argval, CodeType):
            yield from _iterate_references(instruction.argval, namespace)


def _is_user_function(value: object) -> bool:
    return type(value) is FunctionType and not _identify_library(value.__globals__.get("__name__"))


def _identify_library(module_name: object) -> str | None:
    """Return an identifier of the library that contains the module, or None for user code."""
    package_name = str(module_name).partition(".")[0]
    attributes = getattr(sys.modules.get(package_name), "__dict__", {})
    location = next(iter(attributes.get("__path__", ())), attributes.get("__file__"))
    return None if package_name == "__main__" else _identify_package(package_name, location)


@cache
def _identify_package(name: str, location: str | None) -> str | None:
    if name in PLATFORM_PACKAGES:
        return name
    if name in sys.stdlib_module_names and (not location or location.startswith(sys.base_prefix)):
        return name
    if location and {"site-packages", "dist-packages"} & set(Path(location).parts):
        return hash_package_source(Path(location))
    return None
