"""State dicts with OpenOOD's key names load as they are. The references compute logits from those keys alone."""

import pytest
import torch
from builders import CIFAR_PREPROCESSING, create_pixels
from torch.nn import functional as F

from oodlab.models.architectures import Architecture
from oodlab.models.weights import load_weights


class RandomState(dict):
    """Creates each tensor under the key by which a reference first reads it."""

    def apply_convolution(self, name, x, width, size, stride=1):
        weight = torch.randn(width, x.shape[1], size, size) / (size * x.shape[1] ** 0.5)
        return F.conv2d(x, self.setdefault(f"{name}.weight", weight), None, stride, size // 2)

    def apply_batch_norm(self, name, x):
        keys = ("running_mean", "running_var", "weight", "bias")
        offsets = (-0.5, 0.5, 0.5, -0.5)
        self[f"{name}.num_batches_tracked"] = torch.tensor(7)
        self.update({f"{name}.{key}": torch.rand(x.shape[1]) + low for key, low in zip(keys, offsets, strict=True)})
        return F.batch_norm(x, *(self[f"{name}.{key}"] for key in keys))

    def compute_logits(self, x):
        self.update({"fc.weight": torch.randn(10, x.shape[1]) / 10, "fc.bias": torch.randn(10)})
        return F.linear(x.mean((2, 3)), self["fc.weight"], self["fc.bias"])


def compute_resnet18_logits(state, x):
    x = state.apply_batch_norm("bn1", state.apply_convolution("conv1", x, 64, 3)).relu()
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for name in (f"layer{stage}.0", f"layer{stage}.1"):
            stride = width // x.shape[1]
            y = state.apply_batch_norm(
                f"{name}.bn1", state.apply_convolution(f"{name}.conv1", x, width, 3, stride)
            ).relu()
            y = state.apply_batch_norm(f"{name}.bn2", state.apply_convolution(f"{name}.conv2", y, width, 3))
            if stride > 1:
                x = state.apply_batch_norm(
                    f"{name}.shortcut.1", state.apply_convolution(f"{name}.shortcut.0", x, width, 1, stride)
                )
            x = (x + y).relu()
    return state.compute_logits(x)


def compute_wide_resnet_16_2_logits(state, x):
    x = state.apply_convolution("conv1", x, 16, 3)
    for stage, width in enumerate((32, 64, 128), 1):
        for index in range(2):
            name, stride = f"block{stage}.layer.{index}", 2 if stage > 1 and index == 0 else 1
            activated = state.apply_batch_norm(f"{name}.bn1", x).relu()
            y = state.apply_batch_norm(
                f"{name}.bn2", state.apply_convolution(f"{name}.conv1", activated, width, 3, stride)
            ).relu()
            shortcut = x if index else state.apply_convolution(f"{name}.convShortcut", activated, width, 1, stride)
            x = shortcut + state.apply_convolution(f"{name}.conv2", y, width, 3)
    return state.compute_logits(state.apply_batch_norm("bn1", x).relu())


@pytest.mark.parametrize(
    ("architecture", "compute_logits", "prefix"),
    [
        (Architecture("resnet18"), compute_resnet18_logits, ""),
        (Architecture("resnet18"), compute_resnet18_logits, "module."),
        (Architecture("wide_resnet", {"depth": 16, "widen": 2}), compute_wide_resnet_16_2_logits, ""),
    ],
)
def test_logits_match_reference_with_openood_keys(tmp_path, architecture, compute_logits, prefix):
    torch.manual_seed(0)
    state, images = RandomState(), create_pixels(2)
    expected = compute_logits(state, images)
    torch.save({prefix + key: tensor for key, tensor in state.items()}, path := tmp_path / "best.ckpt")
    load_weights(network := architecture.build_network(10, CIFAR_PREPROCESSING.shape).eval(), path)
    torch.testing.assert_close(network(images), expected, rtol=1e-4, atol=1e-4)
