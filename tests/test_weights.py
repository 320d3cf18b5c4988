"""Weights files: nesting, prefixes, EMA entries, and the files that torchvision and timm publish."""

import argparse
import hashlib
import pickle
import re

import numpy as np
import pytest
import timm
import torch
from builders import CIFAR_PREPROCESSING, build_classifier, create_pixels, read_scores
from safetensors.torch import save_file
from torch.nn.utils import prune
from torchvision import models

from oodlab import Guard
from oodlab.errors import OodlabError
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier, hash_weights
from oodlab.models.library_models import load_timm_model, load_torchvision_model
from oodlab.models.weights import load_classifier_weights, load_weights
from oodlab.scoring.saved_model import load_model, save_model


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    ("filename", "wrap_state"),
    [
        ("a.pth", lambda s: s),
        ("a.pt", lambda s: add_prefix("module.", s)),
        ("a.PTH", lambda s: {"epoch": 3, "model": add_prefix("_orig_mod.module.", s)}),
        ("a.pth", lambda s: {"net": {k: v.double() for k, v in s.items() if "num_batches" not in k}, "acc": 9.5}),
        ("a.ckpt", lambda s: {"state_dict": add_prefix("model._orig_mod.", s) | {"loss.weight": torch.ones(5)}}),
        ("a.safetensors", lambda s: add_prefix("classifier.network.", s)),
    ],
)
def test_wrapped_state_dict_loads(tmp_path, filename, wrap_state):
    source, target = build_classifier(seed=1).network, build_classifier(seed=2).network
    (save_file if "safetensors" in filename else torch.save)(wrap_state(dict(source.state_dict())), tmp_path / filename)
    load_weights(target, tmp_path / filename)
    assert hash_weights(target) == hash_weights(source)


@pytest.mark.parametrize(
    ("build_other", "message"),
    [
        (lambda: build_classifier(classes=7), r"fc.weight is \[7, "),
        (lambda: build_classifier("mlp"), r"\d+ missing \(conv1.weight"),
    ],
)
def test_mismatched_tensors_are_named(tmp_path, build_other, message):
    torch.save(build_other().network.state_dict(), tmp_path / "a.pth")
    with pytest.raises(OodlabError, match=message):
        load_weights(build_classifier().network, tmp_path / "a.pth")


def test_weights_file_cannot_run_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "a.pth").write_bytes(pickle.dumps(FileCreator(), 2))
    with pytest.raises(OodlabError, match="state_dict"):
        load_weights(build_classifier().network, tmp_path / "a.pth")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("filename", ["a.pth", "a.safetensors"])
@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04 truncated"])
def test_corrupt_weights_file_is_named(tmp_path, filename, content):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(OodlabError, match=filename):
        load_weights(build_classifier().network, tmp_path / filename)


def select_parameters(state):
    return {name: tensor for name, tensor in state.items() if name.endswith(("weight", "bias"))}


@pytest.mark.parametrize(
    ("plain_key", "ema_key", "build_checkpoint"),
    [
        (
            "state_dict",
            "state_dict_ema",
            lambda plain, ema: {"state_dict": plain, "state_dict_ema": ema, "args": argparse.Namespace(lr=1)},
        ),
        (
            "model",
            "model_ema",
            lambda plain, ema: {
                "model": plain,
                "model_ema": add_prefix("module.", ema) | {"n_averaged": torch.tensor(3)},
            },
        ),
        (
            "state_dict.net",
            "state_dict.ema.net",
            lambda plain, ema: {"state_dict": add_prefix("net.", plain) | add_prefix("ema.net.", ema)},
        ),
        (".", "ema", lambda plain, ema: plain | add_prefix("ema.", ema)),
        ("model", "ema", lambda plain, ema: {"model": plain, "ema": select_parameters(ema)}),
        (
            "model",
            "ema.shadow_params",
            lambda plain, ema: {"model": plain, "ema": {"shadow_params": [*select_parameters(ema).values()]}},
        ),
    ],
    ids=["timm", "torchvision", "Lightning", "flat", "parameters only", "torch_ema"],
)
def test_weights_key_selects_plain_or_ema_weights(tmp_path, plain_key, ema_key, build_checkpoint):
    plain = build_classifier(seed=1).network.state_dict()
    ema = plain | {name: tensor / 2 for name, tensor in select_parameters(plain).items()}
    torch.save(build_checkpoint(plain, ema), path := tmp_path / "checkpoint.pth")
    classifier = build_classifier(seed=2)
    with pytest.raises(OodlabError, match=re.escape(f"model.weights_key={plain_key} or model.weights_key={ema_key}.")):
        load_classifier_weights(classifier, path, None, trains_head=False)
    for key, expected in ((ema_key, ema), (plain_key, plain)):
        load_classifier_weights(classifier, path, key, trains_head=False)
        torch.testing.assert_close(dict(classifier.network.state_dict()), dict(expected), rtol=0, atol=0)


def test_identical_entries_need_no_weights_key(tmp_path):
    source, target = build_classifier(seed=1).network, build_classifier(seed=2).network
    torch.save({"model": source.state_dict(), "best": source.state_dict()}, tmp_path / "a.pth")
    load_weights(target, tmp_path / "a.pth")
    assert hash_weights(target) == hash_weights(source)


def test_pruned_state_loads_into_plain_network(tmp_path):
    source, target = build_classifier(seed=1), build_classifier(seed=2)
    prune.l1_unstructured(source.network.conv1, "weight", 0.5)
    torch.save(source.network.state_dict(), tmp_path / "a.pth")
    load_weights(target.network, tmp_path / "a.pth")
    torch.testing.assert_close(target(create_pixels()), source(create_pixels()))


def test_single_logit_file_loads_into_library_model(tmp_path):
    source = timm.create_model("test_resnet", num_classes=1).eval()
    torch.save(source.state_dict(), tmp_path / "a.pth")
    network, architecture, _, _ = load_timm_model("test_resnet", False, 2, None, {})
    classifier = Classifier(network, CIFAR_PREPROCESSING, ["no", "yes"], architecture, resize_head=True)
    load_classifier_weights(classifier, tmp_path / "a.pth", None, trains_head=False)
    save_model(tmp_path, classifier, {})
    pixels = create_pixels()
    expected = source((pixels - classifier.mean) / classifier.std)[:, 0].sigmoid()
    torch.testing.assert_close(load_model(tmp_path).classifier(pixels).softmax(1)[:, 1], expected)


def test_vit_file_adapts_to_input_size_for_training(tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), path := tmp_path / "a.safetensors")
    expected = timm.create_model("test_vit", True, pretrained_cfg_overlay={"file": str(path)}, img_size=32)
    network, architecture, _, _ = load_timm_model("test_vit", False, 2, 32, {})
    load_classifier_weights(Classifier(network, CIFAR_PREPROCESSING, "ab", architecture), path, None, trains_head=True)
    assert network.pos_embed.equal(expected.pos_embed)


def test_published_googlenet_file_loads_as_in_torchvision(monkeypatch, tmp_path):
    """The published file has auxiliary classifiers, and was trained with transform_input."""
    torch.manual_seed(0)
    state = models.googlenet(aux_logits=True, init_weights=False).state_dict()
    torch.save(state, path := tmp_path / "a.pth")
    weights = models.GoogLeNet_Weights.DEFAULT
    monkeypatch.setattr(weights.value, "url", f"googlenet-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    expected = models.googlenet(weights=weights)
    downloaded = load_torchvision_model("googlenet", True, {})
    from_file = load_torchvision_model("googlenet", False, {}, weights_file=path).network
    load_weights(from_file, path)
    for network in (downloaded.network, from_file):
        assert hash_weights(network) == hash_weights(expected) and network.transform_input


@pytest.mark.parametrize(
    ("build_network", "pattern", "replacement"),
    [
        (lambda: models.DenseNet(4, (2, 2), 8), r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2"),
        (
            lambda: models.VisionTransformer(32, 16, 1, 2, 8, 16),
            r"mlp\.([03])",
            lambda m: f"mlp.linear_{int(m[1]) // 3 + 1}",
        ),
    ],
    ids=["DenseNet", "ViT"],
)
def test_legacy_torchvision_keys_load(tmp_path, build_network, pattern, replacement):
    source, target = build_network(), build_network()
    legacy_state = {re.sub(pattern, replacement, name): tensor for name, tensor in source.state_dict().items()}
    assert legacy_state.keys() != source.state_dict().keys()
    torch.save(legacy_state, tmp_path / "a.pth")
    load_weights(target, tmp_path / "a.pth")
    assert hash_weights(target) == hash_weights(source)


def test_vit_h_14_is_built_at_the_size_of_its_weights():
    with torch.device("meta"):
        network, architecture, inputs, _ = load_torchvision_model("vit_h_14", False, {})
        rebuilt = Architecture(architecture.name, architecture.options).build_network(1000, (3, 518, 518))
    assert inputs["size"] == [518] and network.image_size == rebuilt.image_size == 518


@pytest.fixture
def run_arguments(tmp_path):
    """Arguments for 120 images of 3 classes, and the images as pixels."""
    torch.manual_seed(0)
    labels = np.arange(120) % 3
    images = np.random.default_rng(0).integers(60, size=(120, 32, 32, 3), dtype=np.uint8)
    images[np.arange(120), ..., labels] += 150
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    settings = ("detectors=[msp]", "ood.test=[]", "cache.max_gb=0", "guard.accept=0.8")
    arguments = ("data=folder", f"data.path={tmp_path}/images.npz", "model.size=32", "model.crop_fraction=1", *settings)
    return arguments, torch.tensor(images).permute(0, 3, 1, 2) / 255


def assert_guard_matches_network(run_directory, network, pixels):
    guard = Guard.load(run_directory)
    expected = network.eval()((pixels - guard.classifier.mean) / guard.classifier.std).softmax(1).amax(1)
    assert [verdict.confidence for verdict in guard.predict(pixels)] == pytest.approx(expected.tolist(), rel=1e-4)


def test_evaluate_loads_selected_ema_weights(run_command, run_failing_command, run_arguments, tmp_path):
    arguments, pixels = run_arguments
    plain, ema = (timm.create_model("test_vit", num_classes=3, img_size=32) for _ in range(2))
    torch.save({"state_dict": plain.state_dict(), "state_dict_ema": ema.state_dict()}, tmp_path / "a.pth")
    arguments = ("evaluate", *arguments, "model.name=test_vit", "model.classes=[0,1,2]", f"weights={tmp_path}/a.pth")
    assert "model.weights_key=state_dict_ema" in run_failing_command(*arguments, out=tmp_path / "ambiguous")
    run_directory = run_command(*arguments, "model.weights_key=state_dict_ema", out=tmp_path / "run")
    assert_guard_matches_network(run_directory, ema, pixels[:4])


def test_transform_input_is_required_for_unpublished_weights(run_command, run_failing_command, run_arguments, tmp_path):
    arguments, pixels = run_arguments
    network = models.googlenet(num_classes=3, aux_logits=False, init_weights=False)
    torch.optim.swa_utils.update_bn([(pixels[:32] - 0.45) / 0.22], network)
    torch.save(network.state_dict(), tmp_path / "a.pth")
    model = ("model=torchvision", "model.name=googlenet", "model.classes=[0,1,2]", f"weights={tmp_path}/a.pth")
    message = run_failing_command("evaluate", *arguments, *model, out=tmp_path / "ambiguous")
    assert "+model.options.transform_input" in message
    run_directory = run_command(
        "evaluate", *arguments, *model, "+model.options.transform_input=false", out=tmp_path / "run"
    )
    assert_guard_matches_network(run_directory, network, pixels[:4])


@pytest.mark.parametrize("trainable", ["head", "all"])
@pytest.mark.parametrize(
    ("model", "build_network"),
    [
        (("model=torchvision", "model.name=squeezenet1_1"), models.squeezenet1_1),
        (
            ("model.name=repvit_m0_9", "+model.options.depth=[1,1,1,1]"),
            lambda: timm.create_model("repvit_m0_9", depth=(1, 1, 1, 1)),
        ),
    ],
    ids=["convolutional", "distillation"],
)
def test_imagenet_heads_are_resized_for_training(run_command, run_arguments, tmp_path, model, build_network, trainable):
    arguments, pixels = (*run_arguments[0], *model), run_arguments[1]
    network = build_network()
    torch.optim.swa_utils.update_bn([(pixels - 0.45) / 0.22], network)
    torch.save(network.state_dict(), tmp_path / "a.pth")
    training = (f"weights={tmp_path}/a.pth", f"model.trainable={trainable}", "trainer.max_epochs=1")
    run_directory = run_command("train", *arguments, *training, out=tmp_path / "run")
    classifier = Guard.load(run_directory).classifier
    assert classifier(pixels[:2]).shape == (2, 3)
    if trainable == "head":
        assert read_scores(run_directory).eval("label == prediction").all()
    # The saved weights alone reproduce the model, also where a linear probe bypasses layers.
    rebuilt = Classifier(
        classifier.architecture.build_network(3, (3, 32, 32)),
        classifier.preprocessing,
        "012",
        classifier.architecture,
        resize_head=True,
    )
    load_classifier_weights(rebuilt, run_directory / "model" / "model.safetensors", None, trains_head=False)
    torch.testing.assert_close(rebuilt.eval()(pixels[:4]), classifier(pixels[:4]))
