"""Copies users' modules, and removes the wrappers that hide their layers from forward hooks."""

import copy
from types import MethodType

from torch import Tensor, nn


def copy_module[M: nn.Module](module: M) -> M:
    """`copy.deepcopy`, which alone rejects non-leaf tensor attributes such as a pruned layer's `weight`."""
    memo = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, memo)


def unwrap_network(network: nn.Module) -> nn.Module:
    """Undo `torch.compile` and `DataParallel` at every level, in place. Compiled code skips hooks added later."""
    children = dict(network.named_children())
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_network(network.module)
    if "_orig_mod" in children:
        return unwrap_network(children["_orig_mod"])
    if network._compiled_call_impl:  # set by Module.compile()
        network._compiled_call_impl = None
    if forward := getattr(vars(network).get("forward", type(network).forward), "_torchdynamo_orig_callable", None):
        vars(network)["forward"] = MethodType(getattr(forward, "__func__", forward), network)
    for name, child in children.items():
        if (unwrapped := unwrap_network(child)) is not child:
            setattr(network, name, unwrapped)
    return network
