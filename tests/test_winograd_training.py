import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from oodlab.data.preprocessing import Preprocessing
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier
from oodlab.models.fusion import winograd
from oodlab.models.fusion.training_mode import use_winograd


def create_classifier(architecture_name):
    network = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    return Classifier(network, Preprocessing.from_values(4, 0.5, 0.25), ["a", "b"], Architecture(architecture_name))


@given(st.integers(64, 70), st.integers(1, 9), st.integers(1, 9))
def test_output_and_gradients_match_torch(image_count, height, width):
    torch.manual_seed(0)
    layer = nn.Conv2d(128, 136, 3, padding=1, bias=False)
    x = torch.randn(image_count, 128, height, width, requires_grad=True)
    expected = layer(x)
    with use_winograd(create_classifier("resnet18")):
        actual = layer(x).mul_(1)  # as an in-place activation would
    gradient = torch.randn_like(expected)
    results = [(y, *torch.autograd.grad(y, (x, layer.weight), gradient)) for y in (actual, expected)]
    for values, expected_values in zip(*results, strict=True):
        assert 0 < (values - expected_values).norm() < 2e-5 * expected_values.norm()


def test_other_convolutions_are_unchanged(monkeypatch):
    monkeypatch.delattr(winograd, "compute_convolution")
    x, eligible = torch.randn(64, 128, 4, 4), nn.Conv2d(128, 128, 3, padding=1, bias=False)
    with use_winograd(create_classifier("resnet18")):
        for options in ({"padding": "same"}, {"padding": 1, "stride": 2}, {"padding": 1, "groups": 2}):
            assert nn.Conv2d(128, 128, 3, bias=False, **options)(x).isfinite().all()
    with use_winograd(create_classifier("custom")):
        assert eligible(x).shape == x.shape
    with torch.autocast("cpu"), use_winograd(create_classifier("resnet18")):
        assert eligible(x).dtype == torch.bfloat16
