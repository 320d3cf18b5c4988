"""Queries and edits of an fx graph. Each query accepts None and then returns None or False, so that calls chain."""

import operator
from collections.abc import Sequence

import torch
from torch import fx, nn
from torch.nn import functional as F


def get_called_module[M: nn.Module](node: fx.Node | None, module_type: type[M]) -> M | None:
    if node is None or node.op != "call_module" or node.graph.owning_module is None:
        return None
    module = node.graph.owning_module.get_submodule(str(node.target))
    return module if type(module) is module_type else None


def get_exclusive_input(node: fx.Node | None) -> fx.Node | None:
    """Return the only input of `node`, if `node` is its only user."""
    inputs = node.all_input_nodes if node else []
    return inputs[0] if len(inputs) == 1 and len(inputs[0].users) == 1 else None


def is_relu(node: fx.Node | None) -> bool:
    return node is not None and (node.target in (F.relu, torch.relu) or get_called_module(node, nn.ReLU) is not None)


def get_only_user(node: fx.Node | None) -> fx.Node | None:
    return next(iter(node.users)) if node and len(node.users) == 1 else None


def get_other_addend(node: fx.Node) -> fx.Node | None:
    """Return the other operand, if the only user of `node` is an addition."""
    sum_node = get_only_user(node)
    if (
        sum_node
        and sum_node.target in (operator.add, torch.add)
        and len(sum_node.all_input_nodes) == 2
        and not sum_node.kwargs
    ):
        return next(term for term in sum_node.all_input_nodes if term is not node)
    return None


def replace_nodes(nodes: Sequence[fx.Node], layer: nn.Module, inputs: Sequence[fx.Node]) -> None:
    """Replace `nodes` by one call of `layer`. Only the last node may have users outside `nodes`."""
    last, graph = nodes[-1], nodes[-1].graph
    assert graph.owning_module is not None
    graph.owning_module.add_submodule(name := f"frozen_{last.name}", layer)
    with graph.inserting_after(last):
        last.replace_all_uses_with(graph.call_module(name, tuple(inputs)))
    for node in reversed(nodes):
        graph.erase_node(node)
