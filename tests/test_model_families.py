"""The smallest model of each library family returns the library's own logits, from an image file.

The slow models run only with OODLAB_TEST_SLOW_MODELS=1.
"""

import os

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision import models

from oodlab.data.image_set import convert_to_pixels
from oodlab.data.io.python_inputs import ImageLoader
from oodlab.data.preprocessing import Preprocessing
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier
from oodlab.models.conformance import check_conformance
from oodlab.models.library_models import load_timm_model, load_torchvision_model
from oodlab.models.weights import load_classifier_weights
from oodlab.scoring.saved_model import load_model, save_model
from oodlab.scoring.shared_pass import SharedPass

TORCHVISION_MODELS = "squeezenet1_1 shufflenet_v2_x0_5 mnasnet0_5 mobilenet_v3_small"
SLOW_TORCHVISION_MODELS = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3
    maxvit_t mobilenet_v2 regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d swin_t swin_v2_t vgg11 vit_b_32
    wide_resnet50_2"""
TIMM_MODELS = """test_byobnet test_convnext test_efficientnet test_mambaout test_nfnet test_resnet test_vit dla46_c
    edgenext_xx_small fasternet_t0 ghostnet_050 hgnetv2_b0 inception_next_atto lcnetv2_small levit_128s
    mobilenetv3_small_050 pit_ti_distilled_224 regnetx_002 starnet_s050 tinynext_t"""
SLOW_TIMM_MODELS = """cait_xxs24_224 coat_lite_tiny convit_tiny cpubone_nano crossvit_tiny_240 csatv2 cspnext_tiny
    deit_tiny_distilled_patch16_224 dpn48b efficientformer_l1 efficientformerv2_s0 efficientvim_m1_dist
    efficientvit_b0 efficientvit_m0 emo2_1m eva02_tiny_patch14_224 fastvit_t8 gcvit_xxtiny lowformer_b0
    coatnet_pico_rw_224 poolformer_s12 resmlp_12_224 mobilevit_xxs pvt_v2_b0 repghostnet_050 repvit_m0_9 rexnet_100
    shvit_s1 swiftformer_xs tiny_vit_5m_224 visformer_tiny volo_d1_224 xcit_nano_12_p16_224 hiera_tiny_224
    vit_tiny_r_s16_p8_224"""


def create_parameters(names, slow_names):
    return names.split() + (slow_names.split() if os.environ.get("OODLAB_TEST_SLOW_MODELS") else [])


@pytest.fixture(scope="module")
def image_files(tmp_path_factory):
    """A landscape and a portrait photograph."""
    directory = tmp_path_factory.mktemp("photographs")
    landscape, other = load_sample_images().images
    Image.fromarray(landscape).save(directory / "0.png")
    Image.fromarray(np.rot90(other)).save(directory / "1.png")
    return sorted(directory.iterdir())


@torch.no_grad()
def run_library_model(network, transform, image_files):
    """Return the inputs and logits, after filling zero weights and fitting batch norms so that the image matters."""
    inputs = torch.stack([transform(Image.open(path)) for path in image_files])
    for parameter in network.parameters():
        if parameter.abs().max() < 1e-4:
            parameter.normal_(0, 0.05)
    norms = [layer for layer in network.eval().modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        network(inputs)
    for norm in norms:
        norm.running_var += 0.05 * norm.running_var.mean()  # a constant channel would amplify rounding errors
    return inputs, network.eval()(inputs)


def load_images(paths, preprocessing):
    return np.stack([image.pixels for image in ImageLoader(preprocessing).load_images(paths)])


def assert_logits_match(library_model, weights_file, image_files, inputs, expected):
    network, architecture, input_settings, _ = library_model
    preprocessing, classes = Preprocessing.from_values(**input_settings), list("abcdefg")
    classifier = Classifier(network, preprocessing, classes, architecture, resize_head=True)
    load_classifier_weights(classifier, weights_file, None, trains_head=False)
    check_conformance(classifier)
    assert classifier.head_name is not None and classifier.readout.logits is None
    save_model(weights_file.parent, classifier, {})
    for model in (classifier, load_model(weights_file.parent).classifier):
        pixels = convert_to_pixels(load_images(image_files, model.preprocessing))
        torch.testing.assert_close((pixels - model.mean) / model.std, inputs)
        logits = SharedPass(model, device=torch.device("cpu"))(pixels).logits
        assert (logits - expected).norm() < 1e-3 * (expected[0] - expected[1]).norm()


@pytest.mark.parametrize("name", create_parameters(TORCHVISION_MODELS, SLOW_TORCHVISION_MODELS))
def test_torchvision_logits(name, image_files, tmp_path):
    torch.manual_seed(0)
    is_inception = name in ("googlenet", "inception_v3")
    options = {"transform_input": False, "init_weights": False} if is_inception else {}
    network = models.get_model(name, num_classes=7, **options)
    inputs, expected = run_library_model(network, models.get_model_weights(name).DEFAULT.transforms(), image_files)
    torch.save(network.state_dict(), weights_file := tmp_path / "weights.pth")
    library_model = load_torchvision_model(name, False, options, weights_file=weights_file)
    assert_logits_match(library_model, weights_file, image_files, inputs, expected)


@pytest.mark.parametrize("name", create_parameters(TIMM_MODELS, SLOW_TIMM_MODELS))
def test_timm_logits(name, image_files, tmp_path):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=7)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    inputs, expected = run_library_model(network, transform, image_files)
    torch.save(network.state_dict(), weights_file := tmp_path / "weights.pth")
    assert_logits_match(load_timm_model(name, False, 7, None, {}), weights_file, image_files, inputs, expected)


@pytest.mark.parametrize("overlay", [{"crop_pct": 1.15}, {"crop_mode": "border"}, {"crop_mode": "squash"}])
def test_timm_crop_settings_match_its_transform(overlay, image_files, tmp_path):
    network = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network), normalize=False)
    preprocessing = Preprocessing.from_values(**load_timm_model(f"local-dir:{tmp_path}", True, None, None, {}).inputs)
    for path in image_files:
        expected = transform(Image.open(path)).permute(1, 2, 0).numpy()
        np.testing.assert_array_equal(load_images([path], preprocessing)[0], expected)


def test_torchvision_crop_fractions_give_exact_resize_sizes(monkeypatch):
    monkeypatch.setattr(Architecture, "build_network", lambda *_: None)
    for name in models.list_models(models):
        preprocessing = Preprocessing.from_values(**load_torchvision_model(name, False, {}).inputs)
        assert preprocessing.scaled_size[0] == models.get_model_weights(name).DEFAULT.transforms().resize_size[0]
