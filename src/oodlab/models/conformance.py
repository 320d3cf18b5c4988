"""Checks that a classifier behaves as the detectors assume. Unambiguous faults are repaired in its readout."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier, use_eval_mode
from oodlab.models.readout import flatten_samples
from oodlab.models.unwrapping import copy_module

log = logging.getLogger(__name__)

RELATIVE_TOLERANCE = 1e-3  # above the float32 rounding differences between batch sizes
OUTPUT_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=1),
    "log_softmax": partial(torch.log_softmax, dim=1),
    "sigmoid": torch.sigmoid,
    "logsigmoid": F.logsigmoid,
}


class LayerCall(NamedTuple):
    """`input` and `output` are None where they are not tensors, and `output` also if the call raised."""

    name: str
    input: Tensor | None
    output: Tensor | None


def check_conformance(classifier: Classifier) -> None:
    """Require logits that are deterministic and independent of the batch. Call it after the weights are loaded."""
    pixels = classifier.create_example_pixels()
    other_batch = torch.stack([pixels[0], pixels[1] / 5, 1 - pixels[1] / 10])
    with use_eval_mode(classifier), torch.random.fork_rng(devices=[]):
        expected = classifier.extract_activations(pixels)
        if _is_any_output_different(expected, classifier.extract_activations(other_batch)):
            if _is_any_output_different(expected, classifier.extract_activations(pixels)):
                layer = _find_diverging_layer(classifier, pixels, pixels)
                raise OodlabError(
                    f"The network is not deterministic in eval mode: {layer} returns different outputs for one "
                    "input. F.dropout, for example, needs training=self.training."
                )
            layer = _find_diverging_layer(classifier, pixels, other_batch)
            raise OodlabError(
                f"An image's output depends on the other images in its batch, because of {layer}. Batch norm, for "
                "example, needs track_running_stats=True."
            )
        _require_logits(classifier, pixels)


def require_input_gradient(classifier: Classifier, detector_names: Sequence[str]) -> None:
    """Require a gradient of the logits with respect to the pixels, if `detector_names` is not empty."""
    if not detector_names or _has_input_gradient(classifier):
        return
    classifier.readout = replace(classifier.readout, forces_gradient=True)
    if _has_input_gradient(classifier):
        log.info("detach() and no_grad() in the network are ignored for the input gradient of %s.", detector_names[0])
        return
    raise OodlabError(
        f"{', '.join(detector_names)} requires the gradient of the logits with respect to the input, but "
        f"{_find_gradient_barrier(classifier)} is not differentiable. Select others, as in 'detectors=[msp,auto]'."
    )


def _require_logits(classifier: Classifier, pixels: Tensor) -> None:
    """If the output is a softmax, log-softmax or sigmoid of some layer's output, read the logits from that layer."""
    output = classifier.compute_raw_output(pixels)
    if output.max() > 1 or output.min() < 0 < output.max():  # outside the range of every activation
        return

    def keep_logit_shaped(tensor: Tensor) -> Tensor | None:
        return (
            flatten_samples(tensor).clone()
            if tensor.shape[:1] == output.shape[:1] and tensor.numel() == output.numel()
            else None
        )

    calls = [call for call in _record_calls(classifier, pixels, keep_logit_shaped) if call.output is not None]
    for name, _, candidate in calls:
        for activation_name, activation in OUTPUT_ACTIVATIONS.items():
            assert candidate is not None
            if torch.allclose(activation(candidate), output, 1e-4, 1e-30) and not torch.allclose(candidate, output):
                log.info("The network ends with a %s, so the logits are read from layer '%s'.", activation_name, name)
                classifier.readout = replace(classifier.readout, logits=name)
                return
    is_softmax = (output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-5).all()
    if output.shape[1] > 1 and (is_softmax or (output.logsumexp(1).abs() < 1e-5).all()):
        layer = _describe_layer(classifier, next((call.name for call in calls if _is_equal(call.output, output)), ""))
        raise OodlabError(
            f"The network returns {'probabilities' if is_softmax else 'log-probabilities'}, but detectors require "
            f"logits, and no layer outputs them. Remove the softmax from {layer}."
        )


def _is_equal(first: Tensor | None, second: Tensor | None) -> bool:
    """False if either is unknown. Non-finite values compare equal: scoring reports those."""
    if first is None or second is None or first.shape != second.shape:
        return False
    return not (first.double() - second.double()).norm() > RELATIVE_TOLERANCE * first.double().norm()


def _is_any_output_different(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    """Compares the first image. The features reveal what a zero-initialized head hides."""
    return not all(_is_equal(first[name][0], second[name][0]) for name in first)


def _find_diverging_layer(classifier: Classifier, first_batch: Tensor, second_batch: Tensor) -> str:
    """Describe the innermost layer that maps equal inputs to different outputs for the batches' first image."""

    def record_first_image(batch: Tensor) -> list[LayerCall]:
        return _record_calls(classifier, batch, lambda x: x[0].clone() if x.shape[:1] == batch.shape[:1] else None)

    for first, second in zip(record_first_image(first_batch), record_first_image(second_batch), strict=False):
        if (
            _is_equal(first.input, second.input)
            and first.output is not None
            and not _is_equal(first.output, second.output)
        ):
            return _describe_layer(classifier, first.name)
    return _describe_layer(classifier, "")


def _has_input_gradient(classifier: Classifier) -> bool:
    """A zero gradient is accepted only from a constant network, such as one with an untrained zero head."""
    pixels = classifier.create_example_pixels().requires_grad_()
    with use_eval_mode(classifier), torch.enable_grad(), suppress(RuntimeError):
        logits = classifier(pixels)
        return bool(_compute_gradient(logits, pixels).any()) or logits[0].equal(logits[1])
    return False


def _find_gradient_barrier(classifier: Classifier) -> str:
    """Describe the innermost layer whose input requires a gradient and receives none."""
    frozen = copy_module(classifier).eval().requires_grad_(False)
    with torch.enable_grad():
        for name, inputs, output in _record_calls(frozen, frozen.create_example_pixels().requires_grad_(), lambda x: x):
            if inputs is None or not inputs.requires_grad:
                continue
            if output is None or not output.requires_grad or not _compute_gradient(output, inputs).any():
                return _describe_layer(classifier, name)
    return _describe_layer(classifier, "")


def _compute_gradient(output: Tensor, inputs: Tensor) -> Tensor:
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return torch.autograd.grad(output, inputs, weights, retain_graph=True, materialize_grads=True)[0]


def _record_calls(
    classifier: Classifier, pixels: Tensor, convert: Callable[[Tensor], Tensor | None]
) -> list[LayerCall]:
    """Run the network, up to a RuntimeError. Return its layers' calls in order of completion, children first."""
    calls: list[LayerCall] = []
    pending_inputs: list[Tensor | None] = []

    def convert_first_tensor(value: Any) -> Tensor | None:
        value = value[0] if isinstance(value, tuple) and value else value
        return convert(value) if isinstance(value, Tensor) else None

    def record_input(module: nn.Module, inputs: Any) -> None:
        pending_inputs.append(convert_first_tensor(inputs))

    def record_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        calls.append(LayerCall(name, pending_inputs.pop(), convert_first_tensor(output)))

    with ExitStack() as hooks, suppress(RuntimeError):
        for name, module in classifier.network.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # TorchScript does not support hooks
                hooks.enter_context(module.register_forward_pre_hook(record_input))
                hooks.enter_context(module.register_forward_hook(partial(record_output, name), always_call=True))
        classifier(pixels)
    return calls


def _describe_layer(classifier: Classifier, name: str) -> str:
    type_name = type(classifier.get_layer(name)).__name__
    return f"layer '{name}' ({type_name})" if name else f"{type_name}.forward"
