import logging

import pytest
import torch
from builders import CIFAR_PREPROCESSING, build_classifier, create_pixels, wrap_network
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from oodlab.models.architectures import Architecture
from oodlab.models.classifier import hash_weights
from oodlab.models.fusion import optimize_for_inference
from oodlab.models.fusion.dense_chain import DenseChain
from oodlab.models.fusion.layers import Convolution, FrozenLayer
from oodlab.models.networks.abnormality import pool_to_grid
from oodlab.scoring.devices import select_dtype

requires_bfloat16 = pytest.mark.skipif(
    select_dtype("bfloat16", torch.device("cpu")) != torch.bfloat16, reason="needs a CPU with bfloat16"
)


@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [
        ("densenet", {}, 769_162),
        ("wide_resnet", {"depth": 28, "widen": 10}, 36_479_194),
        ("wide_resnet", {"depth": 40, "widen": 4}, 8_949_210),
        ("resnet18", {}, 11_173_962),
    ],
)
def test_parameter_count_matches_publication(name, options, parameters):
    with torch.device("meta"):
        network = Architecture(name, options).build_network(10, CIFAR_PREPROCESSING.shape)
    assert sum(p.numel() for p in network.parameters()) == parameters


def test_mlp_is_initialized_with_scaled_unit_vectors():
    network = Architecture("mlp").build_network(10, (1, 28, 28))
    norms = [layer.weight.norm(dim=1).mean().item() for layer in network.modules() if isinstance(layer, nn.Linear)]
    assert norms == pytest.approx([1.425**-0.5, 0.85**-0.5, 0.85**-0.5, 1.425**-0.5], rel=1e-5)


def compute_outputs_and_gradient(forward):
    x = create_pixels().requires_grad_()
    outputs = forward(x)
    return outputs, torch.autograd.grad(outputs["logits"][:, 0].sum(), x)[0]


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("densenet", []),
        ("densenet", ["block1.layer.0", "block2.layer.1.conv1", "trans2"]),
        ("wide_resnet", ["block2"]),
        ("resnet18", ["conv1"]),
        ("mlp", ["hidden.1"]),
    ],
)
@pytest.mark.parametrize("onednn", [True, False], ids=["oneDNN", "portable kernels"])
def test_fusion_preserves_outputs_and_gradients(name, layers, onednn, monkeypatch):
    monkeypatch.setattr("oodlab.models.fusion.kernels._uses_onednn", lambda weight: onednn)
    monkeypatch.setattr("oodlab.models.fusion.dense_chain.CHUNK_BYTES", 2**18)  # splits 6 images into chunks of 4 and 2
    model = build_classifier(name)
    initial_hash, frozen = hash_weights(model), optimize_for_inference(model, layers)
    assert isinstance(frozen, torch.fx.GraphModule)
    assert any(isinstance(module, DenseChain) for module in frozen.modules()) == (name == "densenet")
    (actual, gradient), (expected, expected_gradient) = map(
        compute_outputs_and_gradient, (frozen, lambda x: model.extract_activations(x, layers))
    )
    torch.testing.assert_close(dict(actual), expected, atol=1e-4, rtol=1e-4)
    assert (gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()
    assert hash_weights(model) == initial_hash and all(p.requires_grad for p in model.parameters())


@given(st.data())
def test_frozen_convolution_matches_torch(data):
    def draw_pair(minimum, maximum):
        return data.draw(st.tuples(*[st.integers(minimum, maximum)] * 2))

    torch.manual_seed(0)
    groups, relu, bias = data.draw(st.sampled_from([1, 2, 4])), data.draw(st.booleans()), data.draw(st.booleans())
    conv = nn.Conv2d(
        4, 8, draw_pair(1, 4), draw_pair(1, 3), draw_pair(0, 3), draw_pair(1, 2), groups, bias
    ).requires_grad_(False)
    inputs = [torch.randn(2, 4, *draw_pair(7, 10))]
    inputs += [torch.randn_like(conv(*inputs))] * (groups == 1 and data.draw(st.booleans()))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    actual, expected = Convolution(conv, torch.float32, relu)(*inputs), sum(inputs[1:], conv(inputs[0]))
    expected, output_gradient = expected.relu() if relu else expected, torch.randn_like(expected)
    actual_values, expected_values = (
        (output, *torch.autograd.grad(output, inputs, output_gradient)) for output in (actual, expected)
    )
    torch.testing.assert_close(actual_values, expected_values)


@given(st.integers(1, 20), st.integers(1, 14), st.integers(1, 14), st.booleans(), st.booleans())
def test_winograd_convolution_matches_torch(image_count, height, width, bias, has_addend):
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 5, 3, padding=1, bias=bias).requires_grad_(False)
    inputs = [torch.randn(image_count, count, height, width, requires_grad=True) for count in (3, 5)[: 1 + has_addend]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oodlab.models.fusion.kernels.MIN_WINOGRAD_CHANNEL_COUNT", 1)
        patch.setattr("oodlab.models.fusion.winograd.MIN_TILE_COUNT", 1)
        patch.setattr("oodlab.models.fusion.kernels._build_onednn_convolution_kernel", pytest.fail)
        actual, expected = Convolution(conv, torch.float32)(*inputs), sum(inputs[1:], conv(inputs[0]))
        output_gradient = torch.randn_like(expected)
        actual_values, expected_values = (
            (output, *torch.autograd.grad(output, inputs, output_gradient)) for output in (actual, expected)
        )
    torch.testing.assert_close(actual_values, expected_values, atol=5e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=requires_bfloat16)])
@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "test_convnext"])
def test_timm_networks_are_fused(name, dtype):
    torch.manual_seed(0)
    options = {"name": name} | ({"img_size": 32, "dynamic_img_size": False} if "vit" in name else {})
    model = wrap_network(Architecture("timm", options).build_network(5, CIFAR_PREPROCESSING.shape)).eval()
    frozen = optimize_for_inference(model, dtype=dtype)
    assert any(isinstance(module, FrozenLayer) and module.dtype == dtype for module in frozen.modules())
    (actual, gradient), (expected, expected_gradient) = map(
        compute_outputs_and_gradient, (frozen, model.extract_activations)
    )
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    assert (actual["logits"] - expected["logits"]).norm() < tolerance * expected["logits"].norm()
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


@pytest.mark.parametrize("name", ["tf_mobilenetv3_small_075", "regnety_002", "test_resnet"])
def test_timm_batch_norms_are_folded(name):
    torch.manual_seed(0)
    model = wrap_network(Architecture("timm", {"name": name}).build_network(5, CIFAR_PREPROCESSING.shape))
    torch.optim.swa_utils.update_bn([create_pixels(64)], model)
    initial_hash, frozen = hash_weights(model), optimize_for_inference(model.eval())
    called_types = {type(frozen.get_submodule(node.target)) for node in frozen.graph.find_nodes(op="call_module")}
    assert not called_types & {nn.Conv2d, nn.BatchNorm2d, nn.Identity}
    assert torch.nn.functional.batch_norm not in {node.target for node in frozen.graph.nodes}
    (actual, gradient), (expected, expected_gradient) = map(
        compute_outputs_and_gradient, (frozen, model.extract_activations)
    )
    torch.testing.assert_close(actual["logits"], expected["logits"], atol=1e-4, rtol=1e-4)
    assert (gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()
    assert hash_weights(model) == initial_hash


def test_frozen_output_allows_in_place_operation():
    model = wrap_network(nn.Sequential(nn.Linear(32, 2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(192, 5)))
    torch.testing.assert_close(
        *(
            compute_outputs_and_gradient(forward)[1]
            for forward in (optimize_for_inference(model), model.extract_activations)
        )
    )


def test_fused_relu_propagates_nan():
    model = build_classifier()
    model.network.block1.layer[0].conv1.weight.data[0] = torch.nan
    assert optimize_for_inference(model)(create_pixels())["logits"].isnan().all()


class UntraceableNet(nn.Module):
    """Branches on its data and calls view(), so it can be neither traced nor made channels-last."""

    def __init__(self):
        super().__init__()
        self.conv, self.drop, self.out = nn.Conv2d(3, 2, 3, 4), nn.Dropout(), nn.Linear(128, 5)

    def forward(self, x):
        x = self.conv(x) if x.isfinite().all() else x
        return self.out(self.drop(x.view(len(x), -1)))


def test_untraceable_network_runs_unfused(caplog):
    caplog.set_level(logging.DEBUG, "oodlab")
    model = wrap_network(UntraceableNet())
    outputs = optimize_for_inference(model)(create_pixels().contiguous(memory_format=torch.channels_last))
    assert "runs unfused" in caplog.text
    assert model.network.training and model.head_name == "out"
    torch.testing.assert_close(outputs, model.eval().extract_activations(create_pixels()))


@pytest.mark.parametrize("size", [(32, 32), (28, 30), (7, 3)])
def test_grid_pooling_matches_adaptive_pooling(size):
    maps = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(pool_to_grid(maps, 4), nn.functional.adaptive_avg_pool2d(maps, 4))
