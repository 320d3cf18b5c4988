"""Users' networks in unusual forms give the scores of their plain equivalents, or an error that names the layer."""

import copy
import json

import numpy as np
import pytest
import pytorch_lightning as pl
import timm
import torch
from builders import CIFAR_PREPROCESSING, create_pixels, read_scores, wrap_network
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torchvision.models import squeezenet1_1

import oodlab
from oodlab.detectors.base import GradientStep
from oodlab.errors import OodlabError
from oodlab.models.conformance import check_conformance, require_input_gradient
from oodlab.models.submodules import copy_linear_head, install_linear_head
from oodlab.models.unwrapping import copy_module
from oodlab.scoring.saved_model import load_model, save_model
from oodlab.scoring.shared_pass import SharedPass

STEP = GradientStep(temperature=10, epsilon=0.01)
PIXELS = create_pixels(3)


class Network(nn.Module):
    """A body and a head, connected by `connect(self, images)`."""

    def __init__(self, connect=lambda self, x: self.head(self.body(x)), width=5):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten())
        self.head, self.auxiliary_head = nn.Linear(64, width), nn.Linear(64, width)
        self.connect = connect

    def forward(self, x):
        return self.connect(self, x)


class LightningNetwork(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Network()
        self.last_loss = self.model.head.weight.sum()

    def forward(self, x):
        return self.model(x) if x.isfinite().all() else x


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def insert_layer(layer):
    network = Network()
    network.body.insert(2, layer)
    return network


def modify_layers(modify):
    network = Network()
    modify(network.body[0])
    modify(network.head)
    return network


def compile_in_place():
    (network := Network()).compile(backend="eager")
    return network


def compile_forward():
    network = Network()
    network.forward = torch.compile(network.forward, backend="eager")
    return network


def compile_body():
    network = Network()
    network.body = torch.compile(network.body, backend="eager")
    return network


def run_frozen_body(self, x):
    with torch.no_grad():
        features = self.body(x)
    return self.head(features)


def prepare_classifier(network, class_count=5):
    classifier = wrap_network(copy_module(network), class_count)
    check_conformance(classifier)
    require_input_gradient(classifier, ["odin"])
    return classifier


def compute_evidence(classifier, pixels=PIXELS):
    evidence = SharedPass(classifier, device=torch.device("cpu"))(pixels, [STEP])
    return evidence.logits, evidence.features, evidence.stepped[STEP]


def normalize_pixels(pixels):
    mean, std = torch.tensor([CIFAR_PREPROCESSING.mean, CIFAR_PREPROCESSING.std]).view(2, 3, 1, 1)
    return (pixels - mean) / std


EQUIVALENT_NETWORKS = {
    "softmax layer": lambda: nn.Sequential(Network(), nn.Softmax(1)),
    "log_softmax call": lambda: Network(lambda self, x: F.log_softmax(self.head(self.body(x)), 1)),
    "sigmoid call": lambda: Network(lambda self, x: self.head(self.body(x)).sigmoid()),
    "squeezed features": lambda: Network(lambda self, x: self.head(self.body(x).squeeze())),
    "squeezed logits": lambda: Network(lambda self, x: self.head(self.body(x)).squeeze()),
    "unflattened logits": lambda: Network(lambda self, x: self.head(self.body(x))[..., None, None]),
    "detached features": lambda: Network(lambda self, x: self.head(self.body(x).detach())),
    "no_grad body": lambda: Network(run_frozen_body),
    "features first": lambda: Network(lambda self, x: (features := self.body(x), self.head(features))),
    "dict": lambda: Network(lambda self, x: {"embedding": self.body(x), "out": self.head(self.body(x))}),
    "auxiliary output": lambda: Network(lambda self, x: (self.head(self.body(x)), self.auxiliary_head(-self.body(x)))),
    "compiled": lambda: torch.compile(Network(), backend="eager"),
    "compiled in place": compile_in_place,
    "compiled forward": compile_forward,
    "compiled submodule": compile_body,
    "DataParallel": lambda: nn.DataParallel(Network()),
    "weight norm": lambda: modify_layers(parametrizations.weight_norm),
    "pruned with a full mask": lambda: modify_layers(lambda layer: prune.identity(layer, "weight")),
    "LightningModule": LightningNetwork,
}


@pytest.mark.parametrize("build_network", EQUIVALENT_NETWORKS.values(), ids=EQUIVALENT_NETWORKS)
def test_equivalent_network_gives_same_evidence(build_network, tmp_path):
    reference = wrap_network(Network())
    classifier = prepare_classifier(build_network())
    save_model(tmp_path, classifier, {})
    for model in (classifier, load_model(tmp_path, copy_module(build_network())).classifier):
        for pixels in (PIXELS, PIXELS[:1]):
            torch.testing.assert_close(compute_evidence(model, pixels), compute_evidence(reference, pixels))
        torch.testing.assert_close(copy_linear_head(model).state_dict(), reference.head.state_dict())


@pytest.mark.parametrize(
    "modify",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), parametrizations.spectral_norm, nn.utils.spectral_norm],
    ids=["pruned", "spectral norm", "spectral norm hook"],
)
def test_reparametrized_network_gives_its_logits(modify, tmp_path):
    network = modify_layers(modify)
    network(PIXELS)  # leaves non-leaf weights behind, like a training step
    expected = network.eval()(normalize_pixels(PIXELS))
    save_model(tmp_path, prepare_classifier(network), {})
    classifier = load_model(tmp_path, modify_layers(modify)).classifier
    logits, features, _ = compute_evidence(classifier)
    torch.testing.assert_close((logits, copy_linear_head(classifier)(features)), (expected, expected))


@pytest.mark.parametrize("finish", [torch.clone, torch.squeeze, torch.flatten, torch.sigmoid])
def test_single_logit_gives_sigmoid_probability(finish, tmp_path):
    network = Network(lambda self, x: finish(self.head(self.body(x).squeeze())), width=1)
    expected = Network(width=1).eval()(normalize_pixels(PIXELS))[:, 0].sigmoid()
    save_model(tmp_path, prepare_classifier(network, 2), {})
    classifier = load_model(tmp_path, network).classifier
    for image_count in (1, 2, 3):
        logits, features, _ = compute_evidence(classifier, PIXELS[:image_count])
        torch.testing.assert_close(logits.softmax(1)[:, 1], expected[:image_count])
        torch.testing.assert_close(logits[:, 0], -logits[:, 1])
        torch.testing.assert_close(copy_linear_head(classifier)(features), logits)


def test_single_output_stays_single_for_one_class():
    logits = prepare_classifier(Network(width=1), 1).eval()(PIXELS)
    torch.testing.assert_close(logits, Network(width=1).eval()(normalize_pixels(PIXELS)))


@pytest.mark.parametrize(
    ("build_network", "message"),
    [
        (lambda: insert_layer(nn.BatchNorm2d(4, track_running_stats=False)), r"batch.*'body.2' \(BatchNorm2d\)"),
        (lambda: insert_layer(Apply(lambda x: x / x.amax())), r"batch.*'body.2' \(Apply\)"),
        (lambda: Network(lambda self, x: self.head(self.body(x)).softmax(0)), "batch.*Network.forward"),
        (lambda: insert_layer(Apply(F.dropout)), "not deterministic.*'body.2'"),
        (lambda: Network(lambda self, x: self.head(F.dropout(self.body(x)))), "not deterministic.*Network.forward"),
        (lambda: Network(lambda self, x: (self.head(self.body(x)) / 2).softmax(1)), " probabilities.*Network.forward"),
        (lambda: nn.Sequential(Network(), Apply(lambda x: (x / 2).log_softmax(1))), "log-probabilities.*'1'"),
        (lambda: insert_layer(Apply(torch.sign)), "odin requires the gradient.*'body.2'"),
        (lambda: insert_layer(Apply(lambda x: torch.from_numpy(x.numpy()))), "odin requires the gradient.*'body.2'"),
    ],
)
def test_nonconforming_layer_is_named(build_network, message):
    with pytest.raises(OodlabError, match=message):
        prepare_classifier(build_network())


def test_forced_gradient_keeps_backbone_frozen_in_training():
    classifier = prepare_classifier(Network(run_frozen_body))
    classifier.train()(PIXELS).sum().backward()
    assert classifier.network.body[0].weight.grad is None and classifier.head.weight.grad.any()


def test_check_changes_no_state():
    classifier = wrap_network(Network())
    expected = copy.deepcopy(classifier.state_dict()), torch.get_rng_state()
    check_conformance(classifier)
    require_input_gradient(classifier, ["odin"])
    torch.testing.assert_close((classifier.state_dict(), torch.get_rng_state()), expected, rtol=0, atol=0)
    assert classifier.training and all(parameter.grad is None for parameter in classifier.parameters())


def test_model_without_stored_readout_keeps_its_outputs(tmp_path):
    """Version 0.2.0 calibrated its guards on log-probabilities, and without features if it found no head."""
    network = EQUIVALENT_NETWORKS["log_softmax call"]().eval()
    save_model(tmp_path, prepare_classifier(network), {})
    description = json.loads((tmp_path / "model.json").read_text())
    del description["readout"]
    (tmp_path / "model.json").write_text(json.dumps(description | {"head": None}))
    logits, features, _ = compute_evidence(load_model(tmp_path, network).classifier)
    torch.testing.assert_close(logits, network(normalize_pixels(PIXELS)))
    assert features.shape == (3, 0)


DISTILLED_NETWORKS = {
    "deit_tiny_distilled_patch16_224": ({"img_size": 32, "depth": 1}, 2 * 192),
    "repvit_m0_9": ({"depth": (1, 1, 1, 1)}, 384),
}


@pytest.mark.parametrize("name", DISTILLED_NETWORKS)
def test_distillation_heads_form_one_linear_head(name):
    options, feature_count = DISTILLED_NETWORKS[name]
    torch.manual_seed(0)
    network = timm.create_model(name, **options)
    classifier = wrap_network(network, resize_head=True).eval()
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm1d):
            nn.init.normal_(norm.weight), nn.init.normal_(norm.running_mean)
    logits, features, _ = compute_evidence(classifier)
    assert logits.shape == (3, 5) and features.shape == (3, feature_count)
    torch.testing.assert_close(copy_linear_head(classifier)(features), network(normalize_pixels(PIXELS)))


@pytest.mark.parametrize(
    "build_network",
    [
        squeezenet1_1,
        lambda: timm.create_model("repvit_m0_9", depth=(1, 1, 1, 1)),
        lambda: modify_layers(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
        lambda: Network(lambda self, x: self.head(self.body(x)) / 3),
    ],
    ids=["convolutional", "distillation", "pruned", "temperature"],
)
def test_fitted_linear_head_determines_logits(build_network, tmp_path):
    classifier = wrap_network(build_network(), resize_head=True).eval()
    head = install_linear_head(classifier)
    nn.init.normal_(head.weight)
    save_model(tmp_path, classifier, {})
    logits, features, _ = compute_evidence(load_model(tmp_path, build_network()).classifier)
    torch.testing.assert_close(logits, F.linear(features, head.weight.flatten(1), head.bias))


def evaluate_network(network, output_directory, detectors, class_count=2):
    rng = np.random.default_rng(0)
    images, ood_images = rng.integers(256, size=(2, 100, 32, 32, 3), dtype=np.uint8)
    oodlab.evaluate(
        network,
        (images, np.arange(100) % class_count),
        {"dark": ood_images // 2},
        size=32,
        mean=0.5,
        std=0.25,
        classes=list("abcde"[:class_count]),
        out=output_directory,
        overrides=[f"detectors=[{detectors}]", "cache.max_gb=0"],
    )
    return images


def test_evaluate_repairs_network_and_guard_keeps_repairs(tmp_path):
    """One compiled, pruned network with a detached body and a squeezed single sigmoid output."""
    plain = Network(width=1)
    network = Network(lambda self, x: self.head(self.body(x).detach()).squeeze().sigmoid(), width=1)
    prune.identity(network.head, "weight")
    models = {"plain": plain, "unusual": torch.compile(network, backend="eager")}
    verdicts = {}
    for name, model in models.items():
        images = evaluate_network(model, tmp_path / name, "msp,odin,knn")
        verdicts[name] = oodlab.Guard.load(tmp_path / name, model=model).predict(images[0])[0]
    actual, expected = (read_scores(tmp_path / name)[["msp", "odin", "knn"]] for name in ("unusual", "plain"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    probability = plain.eval()((torch.tensor(images[:1]).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).sigmoid().item()
    assert verdicts["unusual"].confidence == pytest.approx(max(probability, 1 - probability), abs=1e-5)
    assert verdicts["unusual"].label == "ab"[probability > 0.5]
    assert verdicts["unusual"].score == pytest.approx(verdicts["plain"].score, abs=1e-5)


def test_evaluate_rejects_batch_statistics_before_scoring(tmp_path, network_passes):
    with pytest.raises(OodlabError, match=r"'body\.2' \(BatchNorm2d\)"):
        evaluate_network(insert_layer(nn.BatchNorm2d(4, track_running_stats=False)), tmp_path, "msp", 5)
    assert network_passes == []
