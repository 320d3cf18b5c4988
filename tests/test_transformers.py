"""`model=transformers`, compared with the library's own pipeline. Slow families need OODLAB_TEST_SLOW_MODELS=1."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from builders import CLASS_COLORS, read_results, read_scores
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images

import oodlab
from oodlab import Guard, OodlabError
from oodlab.data.class_names import map_class_indices
from oodlab.data.image_set import convert_to_pixels
from oodlab.data.io.python_inputs import ImageLoader
from oodlab.data.preprocessing import Preprocessing
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier
from oodlab.models.conformance import check_conformance, require_input_gradient
from oodlab.models.hugging_face.loading import load_transformers_model
from oodlab.models.submodules import copy_linear_head
from oodlab.scoring.saved_model import load_model, save_model
from oodlab.scoring.shared_pass import SharedPass

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.xdist_group("transformers")

RED, GREEN, BLUE = CLASS_COLORS
LABELS = [f"{BLUE}, a synonym", "duplicate", f"another synonym, {RED}", "duplicate", GREEN]
SQUARE, CROP = {"height": 32, "width": 32}, {"do_center_crop": True, "crop_size": {"height": 32, "width": 32}}
COVER = CROP | {"size": {"shortest_edge": 37}}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
VIT = ENCODER | {"intermediate_size": 16}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2}
FAMILIES = {  # the model's class: its config, its processor and that one's settings
    "ViTForImageClassification": (VIT, "ViT", {"size": SQUARE}),
    "ConvNextForImageClassification": (STAGES | {"num_stages": 2}, "ConvNext", {"size": {"shortest_edge": 32}}),
    "SwinForImageClassification": (SWIN, "ViT", {"size": SQUARE, "resample": 1}),
    "DeiTForImageClassificationWithTeacher": (VIT, "DeiT", CROP | {"size": {"height": 39, "width": 39}}),
    "Dinov2ForImageClassification": (ENCODER, "Bit", COVER),
    "BeitForImageClassification": (VIT, "Beit", {"size": SQUARE, "resample": 0}),
    "RegNetForImageClassification": (STAGES | {"groups_width": 4}, "MobileViT", COVER),  # BGR, and no normalization
    "ResNetForImageClassification": (STAGES, "EfficientNet", {"size": SQUARE, "rescale_offset": True}),
    "LevitForImageClassificationWithTeacher": ({"depths": [1] * 3}, "Levit", {}),
}
SLOW_FAMILIES = {
    "MobileNetV1ForImageClassification": ({"depth_multiplier": 0.25}, "MobileNetV1", COVER),
    "MobileNetV2ForImageClassification": ({"depth_multiplier": 0.25}, "MobileNetV2", COVER),
    "MobileViTForImageClassification": ({"hidden_sizes": [16] * 3, "image_size": 32}, "MobileViT", COVER),
    "PoolFormerForImageClassification": ({"depths": [1] * 4}, "PoolFormer", {}),
    "Swinv2ForImageClassification": (SWIN, "ViT", {"size": SQUARE}),
    "CLIPForImageClassification": ({"vision_config": VIT}, "CLIP", COVER),
    "SiglipForImageClassification": ({"vision_config": VIT}, "Siglip", {"size": SQUARE}),
    "SegformerForImageClassification": ({"depths": [1] * 4}, "Segformer", {"size": SQUARE}),
    "SwiftFormerForImageClassification": ({"depths": [1] * 4}, "ViT", {"size": SQUARE}),
    "ConvNextV2ForImageClassification": (STAGES | {"num_stages": 2}, "ConvNext", {}),  # 384, which is not cropped
}
SKIP_SLOW = pytest.mark.skipif(not os.environ.get("OODLAB_TEST_SLOW_MODELS"), reason="set OODLAB_TEST_SLOW_MODELS=1")


def save_tiny_model(directory, name="ViTForImageClassification", labels=LABELS, **config_changes):
    settings, processor_name, processor_settings = (FAMILIES | SLOW_FAMILIES)[name]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings | config_changes, id2label=dict(enumerate(labels))))
    with torch.no_grad():  # at the library's initial scale, the logits barely depend on the image
        for weight in model.parameters():
            noise = torch.randn_like(weight)
            weight.copy_(noise / weight[0].numel() ** 0.5 if weight.ndim > 1 else weight + 0.1 * noise)
        if "Mobile" in name:  # without fitted batch norms, the signal vanishes in these deep networks
            for layer in model.modules():
                layer.momentum = 1
            model.train()(torch.nn.functional.interpolate(torch.randn(8, 3, 2, 2), 32, mode="bilinear"))
    model.save_pretrained(directory)
    getattr(transformers, f"{processor_name}ImageProcessor")(**processor_settings).save_pretrained(directory)
    return directory


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_classifier(name, classes=None):
    network, architecture, inputs, labels = load_transformers_model(str(name), True, False, {}, True)
    return Classifier(network, Preprocessing.from_values(**inputs), classes or labels, architecture).eval()


def compute_logits(classifier, paths):
    images = np.stack([image.pixels for image in ImageLoader(classifier.preprocessing).load_images(paths)])
    return SharedPass(classifier)(convert_to_pixels(images)).logits


def compute_pipeline_logits(name, paths):
    pipeline = transformers.pipeline("image-classification", str(name), device="cpu")
    with torch.no_grad():
        return torch.cat([pipeline.model(**pipeline.preprocess(str(path))).logits for path in paths])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """The first is large enough for a JPEG decoder to downscale it."""
    directory, (temple, flower) = tmp_path_factory.mktemp("photos"), map(Image.fromarray, load_sample_images().images)
    temple.resize((1600, 1200)).save(directory / "a.jpg")
    flower.resize((203, 301)).save(directory / "b.png")
    temple.resize((500, 160)).convert("L").save(directory / "c.jpg")
    return sorted(directory.iterdir())


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("vit"))


@pytest.mark.parametrize("name", [*FAMILIES, *(pytest.param(name, marks=SKIP_SLOW) for name in SLOW_FAMILIES)])
def test_family_matches_pipeline(name, photos, tmp_path):
    directory = save_tiny_model(tmp_path / "source", name)
    expected, classifier = compute_pipeline_logits(directory, photos), load_classifier(directory)
    check_conformance(classifier)
    require_input_gradient(classifier, ["odin"])
    copy_linear_head(classifier)
    assert classifier.classes == LABELS and len(classifier.find_stages()) > 1
    save_model(tmp_path / "saved", classifier, {})
    shutil.rmtree(directory)
    for each in (classifier, load_model(tmp_path / "saved").classifier):
        assert (compute_logits(each, photos) - expected).norm() < 1e-3 * (expected[0] - expected[1]).norm()


@pytest.mark.parametrize("name", ["microsoft/resnet-50", pytest.param("google/vit-base-patch16-224", marks=SKIP_SLOW)])
def test_hub_model_matches_pipeline(name, photos):
    try:
        classifier = load_classifier(name)
    except OodlabError as error:
        if isinstance(error.__cause__, OSError):
            pytest.skip(f"needs the Hugging Face hub: {error}")
        raise
    torch.testing.assert_close(
        compute_logits(classifier, photos), compute_pipeline_logits(name, photos), atol=1e-3, rtol=0
    )
    assert map_class_indices(["church", "chain_saw", "chainsaw"], classifier.classes).tolist() == [497, 491, 491]


def test_evaluated_guard_needs_no_source_and_exports(run_command, image_directory, request, tmp_path):
    directory = save_tiny_model(tmp_path / "source")
    settings = ("data=folder", f"data.path={image_directory}", "ood.test=[uniform]", "limit=40")
    detectors = "detectors=[msp,odin,mahalanobis,auto]"
    run = run_command(
        "evaluate", "model=transformers", f"model.name={directory}", *settings, detectors, out=tmp_path / "run"
    )
    paths = list(read_scores(run).query("set == 'id'")["id"])
    expected = compute_pipeline_logits(directory, paths).softmax(1).max(1)
    shutil.rmtree(directory)
    verdicts = Guard.load(run).predict(paths)
    assert [verdict.label for verdict in verdicts] == [LABELS[index] for index in expected.indices]
    assert [verdict.confidence for verdict in verdicts] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert read_results(run).loc[("auto", "uniform"), "auroc"] > 95

    repeated = run_command("evaluate", f"run={run}", "detectors=[msp]", out=tmp_path / "repeated")
    assert read_scores(repeated)["msp"].tolist() == pytest.approx(read_scores(run)["msp"].tolist())

    onnxruntime = request.getfixturevalue("onnxruntime")
    run_command("export", run, "--onnx", tmp_path / "guard.onnx", "--input", "image")
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    scores = [session.run(["score"], {"image": np.asarray(Image.open(path))})[0][0] for path in paths]
    assert scores == pytest.approx([verdict.score for verdict in verdicts], abs=0.01)


@pytest.mark.parametrize("trainable", ["head", "all"])
def test_training_fits_new_classes(run_command, image_directory, tmp_path, trainable):
    directory = save_tiny_model(tmp_path / "source", "DeiTForImageClassificationWithTeacher")
    settings = ("data=folder", f"data.path={image_directory}", "ood.test=[]", "detectors=[msp]")
    recipe = ("model.trainable=all", "model.recipe.lr=0.01", "model.recipe.epochs=4") * (trainable == "all")
    run = run_command(
        "train", "model=transformers", f"model.name={directory}", *settings, *recipe, out=tmp_path / "run"
    )
    guard, paths = Guard.load(run), sorted(image_directory.glob("*/*.png"))
    assert (
        np.mean([each.label == path.parent.name for each, path in zip(guard.predict(paths), paths, strict=True)]) > 0.95
    )
    weights = (
        next(each.network.deit.layernorm.parameters()) for each in (guard.classifier, load_classifier(directory))
    )
    assert torch.equal(*weights) == (trainable == "head")


def test_model_object_brings_processor_and_labels(model_directory, image_directory, photos, tmp_path):
    model = transformers.AutoModelForImageClassification.from_pretrained(model_directory)
    results = oodlab.evaluate(
        model, image_directory, ["uniform"], overrides=["detectors=[msp]", "limit=20"], out=tmp_path
    )
    expected = compute_pipeline_logits(model_directory, photos)
    for guard in (Guard.load(results.attrs["folder"]), Guard.load(tmp_path, model=model)):
        torch.testing.assert_close(compute_logits(guard.classifier, photos), expected, atol=1e-4, rtol=0)
        assert guard.classifier.classes == LABELS
    model.classifier = torch.nn.Sequential(torch.nn.Tanh(), model.classifier)
    with pytest.raises(OodlabError, match="differs from what transformers builds"):
        oodlab.evaluate(model, image_directory)


def test_plain_module_still_requires_its_inputs(image_directory):
    with pytest.raises(OodlabError, match="requires mean, std, classes for Linear"):
        oodlab.evaluate(torch.nn.Linear(1, 1), image_directory, size=32)


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs"),
        ("config.json", {"model_type": "bert"}, "no image classifier"),
        ("config.json", {"model_type": "timm_wrapper"}, "Use model=timm"),
        ("config.json", {"quantization_config": {"load_in_8bit": True}}, "is quantized"),
        ("config.json", {"problem_type": "multi_label_classification"}, "one class per image"),
        ("config.json", {"num_hidden_layers": 4}, "lack"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 32}}, "varying size"),
        (
            "preprocessor_config.json",
            CROP | {"image_processor_type": "PerceiverImageProcessor", "crop_size": 40},
            "more than",
        ),
    ],
)
def test_unreproducible_model_is_refused(model_directory, tmp_path, file_name, changes, message):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    update_json(directory / file_name, **changes)
    with pytest.raises(OodlabError, match=message):
        load_classifier(directory)


def test_backbone_without_head_can_only_be_trained(model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    state = load_file(model_directory / "model.safetensors")
    save_file({key: value for key, value in state.items() if "classifier" not in key}, directory / "model.safetensors")
    with pytest.raises(OodlabError, match="no classification head"):
        load_classifier(directory)
    network = load_transformers_model(str(directory), True, True, {}, True).network
    assert network.vit.layernorm.weight.equal(state["vit.layernorm.weight"])


def test_single_logit_and_grayscale(photos, tmp_path):
    directory = save_tiny_model(tmp_path, labels=["defect"], num_channels=1)
    update_json(directory / "preprocessor_config.json", image_mean=[0.4], image_std=[0.2], do_convert_rgb=False)
    classifier = load_classifier(directory, ["good", "defect"])
    inputs = transformers.AutoImageProcessor.from_pretrained(directory)(Image.open(photos[2]), return_tensors="pt")
    expected = classifier.network(**inputs).logits.sigmoid().item()
    assert compute_logits(classifier, photos[2]).softmax(1)[0, 1].item() == pytest.approx(expected, abs=1e-5)


def test_stored_config_selects_no_code():
    keys = {"attn_implementation": "./kernel", "auto_map": {"AutoModel": "own.Model"}, "model_type": "timm_wrapper"}
    options = {"name": "CLIPForImageClassification", "config": keys | {"vision_config": VIT | keys}}
    config = Architecture("transformers", options).build_network(2, (3, 32, 32)).config
    for each in (config, config.vision_config):
        assert each._attn_implementation == "sdpa" and not hasattr(each, "auto_map") and "clip" in each.model_type
    for name in ("pipeline", "TimmWrapperForImageClassification"):
        with pytest.raises(OodlabError, match="no supported image classifier"):
            Architecture("transformers", {"name": name, "config": {}}).build_network(2, (3, 32, 32))


def test_class_matches_whole_label_before_synonyms():
    model_classes = ["apple, rotten", "Apple", "crane", "crane", "Cardigan, corgi", "sweater, cardigan"]
    assert map_class_indices(["apple", "rotten", "cardigan"], model_classes).tolist() == [1, 0, 4]
    with pytest.raises(OodlabError, match="crane"):
        map_class_indices(["crane"], model_classes)
