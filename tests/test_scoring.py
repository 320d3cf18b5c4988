import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from builders import CIFAR_PREPROCESSING, build_classifier, create_pixels, load_odin_densenet, wrap_network
from pytorch_ood.detector import ODIN
from pytorch_ood.detector import MaxSoftmax as ReferenceMaxSoftmax
from test_models import UntraceableNet, requires_bfloat16

from oodlab.data.io.arrays import read_npz
from oodlab.detectors import Detector, GradientStep, MaxSoftmax, Odin
from oodlab.errors import OodlabError
from oodlab.scoring.devices import get_default_device
from oodlab.scoring.precision import PRECISION_SCOPES, use_full_precision
from oodlab.scoring.scorer import Scorer
from oodlab.scoring.shared_pass import SharedPass


def test_msp_and_odin_match_pytorch_ood(real_data):
    model = load_odin_densenet(real_data)
    image_sets = (
        read_npz(real_data / name / "test.npz", 50).build_image_set(name, CIFAR_PREPROCESSING)
        for name in ("cifar10", "tinyimagenet")
    )
    pixels = torch.cat([images.read_pixels() for images in image_sets])
    actual = Scorer(model, {"msp": MaxSoftmax(), "odin": Odin()})(pixels).by_detector
    expected = -torch.cat([ODIN(model, eps=0.0014, temperature=1000)(batch) for batch in pixels.split(10)]).numpy()
    assert np.mean(abs(actual["odin"] - expected) <= 0.01 * np.ptp(expected)) >= 0.99
    with torch.no_grad():
        np.testing.assert_allclose(actual["msp"], -ReferenceMaxSoftmax(model)(pixels), atol=1e-4)


@pytest.mark.parametrize(("temperature", "logit_scale"), [(1, 1), (1000, 1), (1, 15)])
def test_odin_matches_float64_formula_under_saturation(temperature, logit_scale):
    model = build_classifier("mlp")
    model.network.fc.weight.data *= logit_scale
    exact, pixels = copy.deepcopy(model).double(), create_pixels(20).double().requires_grad_()
    (gradient,) = torch.autograd.grad((exact(pixels) / temperature).log_softmax(1).amax(1).sum(), pixels)
    shared_pass = SharedPass(model)
    stepped = shared_pass(create_pixels(20), [step := GradientStep(temperature, 0.01)]).stepped[step]
    torch.testing.assert_close(
        stepped.double(), exact(pixels + 0.01 * gradient.sign()), atol=1e-3 * logit_scale, rtol=0
    )
    norms = shared_pass.compute_gradient_norms(create_pixels(20), temperature)
    torch.testing.assert_close(norms, gradient.abs().sum((1, 2, 3)), rtol=1e-3, atol=0)


def test_odin_without_temperature_or_step_equals_msp():
    scores = Scorer(build_classifier(), {"msp": MaxSoftmax(), "odin": Odin(1, 0)})(create_pixels()).by_detector
    np.testing.assert_array_equal(scores["msp"], scores["odin"])


def test_scores_ignore_inference_mode_autocast_and_batch_size():
    model = build_classifier()
    expected = Scorer(model, {"odin": Odin(1)})(create_pixels()).by_detector["odin"]
    with torch.inference_mode(), torch.autocast("cpu"):
        actual = Scorer(model, {"odin": Odin(1)}, batch_size=1)(create_pixels()).by_detector["odin"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("scope", "name", "value"),
    [
        (torch.backends, "fp32_precision", "tf32"),
        (torch.backends.cudnn, "fp32_precision", "tf32"),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.mkldnn, "fp32_precision", "bf16"),
        (torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
    ],
)
def test_full_precision_overrides_and_restores_caller_settings(scope, name, value, monkeypatch, request):
    get_state = torch.backends._get_fp32_precision_state  # unlike the public getters, it shows what is inherited
    request.addfinalizer(partial(torch.backends._set_fp32_precision_state, get_state()))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    setattr(scope, name, value)
    expected = get_state()
    with use_full_precision(torch.device("cpu")):
        assert {scope.fp32_precision for scope in PRECISION_SCOPES} == {"ieee"}
        assert torch.backends.cudnn.deterministic and torch.backends.cudnn.benchmark
    assert get_state() == expected


@pytest.mark.parametrize(("accelerator", "expected"), [(None, "cpu"), (torch.device("xpu"), "xpu")])
def test_default_device_is_the_available_accelerator(accelerator, expected, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: accelerator)
    assert get_default_device() == torch.device(expected)


def test_non_finite_scores_raise():
    class InfiniteDetector(Detector):
        def forward(self, evidence):
            return evidence.logits[:, 0] / 0

    with pytest.raises(OodlabError, match=r"'broken'.*not finite"):
        Scorer(build_classifier(), {"broken": InfiniteDetector()})(create_pixels())


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("build", [build_classifier, lambda: wrap_network(UntraceableNet())])
def test_threaded_batches_match_single_batch(build, two_threads):
    model, step = build(), GradientStep(10.0, 0.01)
    threaded, single_batch = (SharedPass(model, batch_size=size)(create_pixels(11), [step]) for size in (2, 11))
    torch.testing.assert_close(vars(threaded), vars(single_batch), atol=1e-3, rtol=0)
    with ThreadPoolExecutor(1) as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 2


@requires_bfloat16
def test_bfloat16_preserves_logits_and_odin_step():
    model, step = build_classifier(), GradientStep(1000.0, 0.0014)
    reduced, exact = (SharedPass(model, precision=name)(create_pixels(64), [step]) for name in ("bfloat16", "float32"))
    assert reduced.logits.dtype == reduced.features.dtype == torch.float32
    assert 0 < (reduced.logits - exact.logits).norm() < 0.02 * exact.logits.norm()
    logit_increases = [
        (evidence.stepped[step].amax(1) - evidence.logits.amax(1)).mean().item() for evidence in (reduced, exact)
    ]
    assert logit_increases[0] == pytest.approx(logit_increases[1], rel=0.2)


def test_bfloat16_is_ignored_without_cpu_support(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    model = build_classifier("mlp")
    assert SharedPass(model, precision="bfloat16")(create_pixels()).logits.equal(
        SharedPass(model)(create_pixels()).logits
    )
    with pytest.raises(OodlabError, match="float32"):
        SharedPass(model, precision="half")
