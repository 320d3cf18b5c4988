"""The contract of all detectors, and their agreement with pytorch-ood."""

import copy
import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from builders import CIFAR_PREPROCESSING, build_classifier, create_pixels, load_odin_densenet
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from pytorch_ood import api
from pytorch_ood import detector as reference
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from oodlab import Guard, OodlabError
from oodlab.data.image_set import ImageSet
from oodlab.data.io.arrays import read_npz
from oodlab.data.labeled_dataset import open_digits
from oodlab.detectors import BUILT_IN, KNN, Evidence, FittedDetector, PytorchOod, neighbor_search
from oodlab.detectors.moments import Moments
from oodlab.models.submodules import FeatureExtractor, NetworkTail, copy_linear_head
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.fit_data import collect_fit_data, fit_detectors
from oodlab.scoring.key_migration import RENAMED_ATTRIBUTES, migrate_state_keys
from oodlab.scoring.saved_model import load_model, save_model
from oodlab.scoring.scorer import Scorer

CONFIG_DIRECTORY = ROOT / "conf" / "detectors"
NATIVE_NAMES = yaml.safe_load((CONFIG_DIRECTORY / "all.yaml").read_text())["defaults"]
CONTRACT_NAMES = [*NATIVE_NAMES, "GMM", "KLMatching"]


def build_detector(name):
    if name not in NATIVE_NAMES:
        return PytorchOod(name)
    settings = yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_text())[name]
    member = next(member for member in BUILT_IN.values() if settings["_target_"].endswith(f".{member.__name__}"))
    return member(**{key: value for key, value in settings.items() if key not in ("_target_", "epsilon")})


def fit_detector(detector, model, train, validation=None):
    detector.attach(model)
    if isinstance(detector, FittedDetector):
        fit_detectors([detector], collect_fit_data([detector.needs], model, train, validation))
    return detector


def compute_scores(detector, model, images):
    return Scorer(model, {"detector": detector})(images).by_detector["detector"]


@pytest.fixture(scope="module")
def digits_inputs(demo_run):
    model = Guard.load(demo_run).classifier
    splits = open_digits(0).split(model.preprocessing)
    id_pixels = splits.test.read_pixels(slice(100))
    return model, splits, id_pixels, torch.rand(id_pixels.shape, generator=torch.Generator().manual_seed(0))


def test_all_config_lists_every_untrained_native_detector():
    assert set(BUILT_IN) - set(NATIVE_NAMES) == {"abnormality", "kernel_ensemble", "pytorch_ood"}


@pytest.mark.parametrize("name", CONTRACT_NAMES)
def test_detector_contract(name, digits_inputs, tmp_path):
    model, splits, id_pixels, noise = digits_inputs
    detector = fit_detector(build_detector(name), model, splits.train, splits.validation)
    images = torch.cat([id_pixels, noise, torch.zeros_like(noise[:1]), torch.ones_like(noise[:1])])
    scores = compute_scores(detector, model, images)
    assert np.isfinite(scores).all()
    assert roc_auc_score([1] * 100 + [0] * 100, scores[:200]) > 0.55

    individually = [compute_scores(detector, model, images[row : row + 1])[0] for row in (0, 57, 150)]
    np.testing.assert_allclose(individually, scores[[0, 57, 150]], rtol=1e-3, atol=1e-4 * scores[:100].std())

    save_model(tmp_path, model, {"detector": detector})
    loaded = load_model(tmp_path)
    np.testing.assert_allclose(
        compute_scores(loaded.detectors["detector"], loaded.classifier, images), scores, rtol=1e-9
    )

    refitted = fit_detector(build_detector(name), model, splits.calibration, splits.test)
    fit_detector(refitted, model, splits.train, splits.validation)
    np.testing.assert_array_equal(compute_scores(refitted, model, images), scores)


@pytest.mark.parametrize("name", [name for name in NATIVE_NAMES if name not in ("msp", "odin", "auto")])
def test_native_detector_exports_to_onnx(onnxruntime, name, digits_inputs, tmp_path):
    from oodlab.scoring.export import export_onnx

    model, splits, id_pixels, _ = digits_inputs
    detector = fit_detector(build_detector(name), model, splits.train)
    guard = Guard(model, name, detector, Calibration.fit(scores := compute_scores(detector, model, id_pixels), 0.95))
    export_onnx(guard, tmp_path / "guard.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "guard.onnx").run(["score"], {"pixels": id_pixels.numpy()})
    np.testing.assert_allclose(exported, scores, atol=1e-3 * np.ptp(scores))


def test_large_onnx_export_writes_named_weights_file(onnxruntime, digits_inputs, tmp_path, monkeypatch):
    from oodlab.scoring.export import export_onnx

    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    model, _, id_pixels, _ = digits_inputs
    scores = compute_scores(detector := build_detector("energy"), model, id_pixels)
    export_onnx(Guard(model, "energy", detector, Calibration.fit(scores, 0.95)), tmp_path / "export" / "guard.onnx")
    directory = (tmp_path / "export").rename(tmp_path / "moved")
    assert sorted(path.name for path in directory.iterdir()) == ["guard.onnx", "guard.onnx.data"]
    (exported,) = onnxruntime.InferenceSession(directory / "guard.onnx").run(["score"], {"pixels": id_pixels.numpy()})
    np.testing.assert_allclose(exported, scores, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in CONTRACT_NAMES if isinstance(build_detector(name), FittedDetector)])
def test_scoring_before_fit_raises(name, digits_inputs):
    model, _, id_pixels, _ = digits_inputs
    (detector := build_detector(name)).attach(model)
    with pytest.raises(OodlabError, match="not been"):
        Scorer(model, {name: detector})
    with pytest.raises(OodlabError, match="not been fitted"):
        detector(Evidence(id_pixels, **model.extract_activations(id_pixels)))


@pytest.mark.parametrize("name", ["auto", "mahalanobis", "knn", "vim"])
def test_fit_raises_on_constant_features(name, digits_inputs):
    model, splits, *_ = digits_inputs
    constant_model = copy.deepcopy(model)
    constant_model.network.hidden[0][0].weight.data.zero_()
    with pytest.raises(OodlabError, match="same for every training image"):
        fit_detector(build_detector(name), constant_model, splits.train, splits.validation)


@pytest.mark.parametrize("name", NATIVE_NAMES)
def test_fit_accepts_few_images_with_missing_classes(name, digits_inputs):
    model, splits, id_pixels, _ = digits_inputs
    detector = fit_detector(
        build_detector(name), model, splits.train.select_subset(slice(4)), splits.validation.select_subset(slice(3))
    )
    assert len(set(compute_scores(detector, model, id_pixels))) > 90


@pytest.mark.parametrize("name", ["auto", "fdbd", "react", "relative_mahalanobis"])
def test_migration_restores_renamed_state_keys(name, digits_inputs):
    model, splits, *_ = digits_inputs
    detector = fit_detector(build_detector(name), model, splits.train.take_first(50), splits.validation)
    old_names = {new: old for new_names in RENAMED_ATTRIBUTES.values() for old, new in new_names.items()}
    state = detector.state_dict()
    old_state = {".".join(old_names.get(part, part) for part in key.split(".")): state[key] for key in state}
    assert old_state.keys() != state.keys()
    torch.testing.assert_close(migrate_state_keys(detector, old_state), dict(state), rtol=0, atol=0)


def test_migration_keeps_attributes_of_user_subclass():
    class CustomReAct(BUILT_IN["react"]):
        ceiling: torch.Tensor

    state = CustomReAct().state_dict()
    assert list(migrate_state_keys(CustomReAct(), state)) == list(state) == ["ceiling", "clip_threshold"]


def test_all_detectors_are_fitted_in_one_pass(digits_inputs, network_passes):
    model, splits, *_ = digits_inputs
    detectors = [
        detector
        for detector in map(build_detector, NATIVE_NAMES)
        if isinstance(detector, FittedDetector) and not detector.needs.validation
    ]
    for detector in detectors:
        detector.attach(model)
    fit_detectors(detectors, collect_fit_data([detector.needs for detector in detectors], model, splits.train))
    assert network_passes == [[]] and all(detector.ready for detector in detectors)


def test_fit_reads_only_bank_size_images(digits_inputs):
    model, splits, *_ = digits_inputs
    read, train = [], splits.train
    recording_set = ImageSet(**vars(train) | {"read": lambda rows: (read.extend(rows), train.read(rows))[1]})
    assert len(fit_detector(KNN(5, bank_size=30), model, recording_set).bank) == len(set(read)) == 30


@given(st.integers(0, 99), st.integers(4, 40), st.integers(1, 9))
def test_streamed_moments_match_numpy(seed, count, batch):
    rng = np.random.default_rng(seed)
    vectors, labels = rng.normal(1e4, 1, (count, 3)), rng.choice([0, 1, 3], count)
    moments = Moments(5, 3)
    for start in range(0, count, batch):
        moments.add_batch(torch.tensor(vectors[start : start + batch]), torch.tensor(labels[start : start + batch]))
    means = {label: vectors[labels == label].mean(0) for label in sorted(set(labels))}
    np.testing.assert_allclose(moments.class_means, list(means.values()))
    np.testing.assert_allclose(moments.covariance, np.cov(vectors.T, bias=True), atol=1e-9)
    residuals = vectors - [means[label] for label in labels]
    np.testing.assert_allclose(moments.within_class_covariance, residuals.T @ residuals / count, atol=1e-9)


@given(st.integers(1, 30), st.integers(1, 40))
def test_neighbor_search_spans_blocks(rows, k):
    queries, bank = torch.randn(rows + 3, 4, generator=torch.Generator().manual_seed(k)).split([3, rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbor_search, "BLOCK_ROW_COUNT", 7)
        actual = neighbor_search.find_top_inner_products(queries, bank, k)
    np.testing.assert_allclose(actual, -np.sort(-(queries @ bank.T).numpy())[:, :k], atol=1e-5)


@pytest.fixture(scope="module")
def densenet_inputs(real_data):
    """The authors' DenseNet on CIFAR-10: the fit data of 800 training images, and evidence for ID and OOD images."""
    model = load_odin_densenet(real_data)
    train = read_npz(real_data / "cifar10" / "train.npz", 800).build_image_set("train", CIFAR_PREPROCESSING)
    detectors = [
        detector
        for detector in map(build_detector, NATIVE_NAMES)
        if isinstance(detector, FittedDetector) and not detector.needs.validation
    ]
    fit_data = collect_fit_data([detector.needs for detector in detectors], model, train)
    files = (real_data / name / "test.npz" for name in ("cifar10", "tinyimagenet"))
    images = torch.cat(
        [read_npz(file, 50).build_image_set("test", CIFAR_PREPROCESSING).read_pixels() for file in files]
    )
    with torch.no_grad():
        return model, fit_data, Evidence(images, **model.extract_activations(images))


def select_high_variance_features(fit_data, evidence):
    columns = fit_data.sample["features"].std(0).topk(48).indices
    train = Evidence(None, None, fit_data.sample["features"][:, columns])
    sample = {**fit_data.sample, "features": train.features, "directions": train.directions}
    moments = {
        input_name: Moments.from_vectors(sample[input_name], sample["labels"]) for input_name in fit_data.moments
    }
    return replace(fit_data, moments=moments, sample=sample), replace(evidence, features=evidence.features[:, columns])


def wrap_head_for_feature_maps(head):
    return torch.nn.Sequential(torch.nn.Flatten(), head)


def negate_scores(scores, count):
    return -scores


# Each pytorch-ood detector, and the conversion of its outlier score to ours, given the number of training images.
REFERENCE_DETECTORS = {
    "max_logit": (lambda head: reference.MaxLogit(None), negate_scores),
    "energy": (lambda head: reference.EnergyBased(None), negate_scores),
    "entropy": (lambda head: reference.Entropy(None), negate_scores),
    "mahalanobis": (lambda head: reference.Mahalanobis(None), lambda scores, count: -2 * count * scores),
    "mahalanobis_normalised": (lambda head: reference.Mahalanobis(None), lambda scores, count: -2 * count * scores),
    "relative_mahalanobis": (lambda head: reference.RMD(None), lambda scores, count: -count * scores),
    "knn": (lambda head: reference.KNN(None, 8), negate_scores),
    "nnguide": (lambda head: reference.NNGuide(None, head, 8), negate_scores),
    "vim": (lambda head: reference.ViM(None, 30, head.weight, head.bias), negate_scores),
    "react": (lambda head: reference.ReAct(None, wrap_head_for_feature_maps(head), percentile=0.9), negate_scores),
    "ash": (lambda head: reference.ASH(None, wrap_head_for_feature_maps(head), percentile=0.9), negate_scores),
    "scale": (lambda head: reference.SCALE(None, wrap_head_for_feature_maps(head), 0.85), negate_scores),
    "fdbd": (lambda head: reference.fDBD(None, head), negate_scores),
    "nci": (lambda head: reference.NCI(None, head, 0.001), negate_scores),
}


@pytest.mark.xdist_group("real features")
@pytest.mark.parametrize("name", REFERENCE_DETECTORS)
def test_native_detector_matches_pytorch_ood(name, densenet_inputs):
    model, fit_data, evidence = densenet_inputs
    if "mahalanobis" in name:  # most features are near-constant, where the two ridge terms differ
        fit_data, evidence = select_high_variance_features(fit_data, evidence)
    (detector := build_detector(name)).attach(model)
    fit_detectors([detector] if isinstance(detector, FittedDetector) else [], fit_data)
    reference_detector, convert = REFERENCE_DETECTORS[name][0](copy_linear_head(model)), REFERENCE_DETECTORS[name][1]
    if name == "vim":
        reference_detector.d = len(detector.minor_axes) - detector.minor_axes.shape[1]
    input_kind = next(
        member for member in ("logits", "features", "feature_maps") if hasattr(reference_detector, f"predict_{member}")
    )
    input_name = "logits" if input_kind == "logits" else "directions" if name.endswith("normalised") else "features"
    train, test = (
        x[..., None, None] if input_kind == "feature_maps" else x
        for x in (fit_data.sample[input_name], evidence[input_name])
    )
    getattr(reference_detector, f"fit_{input_kind}")(train, fit_data.sample["labels"])
    expected = convert(getattr(reference_detector, f"predict_{input_kind}")(test), len(train)).double()
    np.testing.assert_allclose(detector(evidence), expected, atol=2e-3 * expected.std())


@pytest.mark.xdist_group("real features")
def test_gen_matches_pytorch_ood_above_its_probability_clamp(densenet_inputs):
    evidence = densenet_inputs[2]
    softened = Evidence(evidence.pixels, evidence.logits / 4, evidence.features)
    assert softened.logits.softmax(1).min() > 1e-7
    np.testing.assert_allclose(
        build_detector("gen")(softened), -10 * reference.GEN(None).predict_logits(softened.logits), rtol=1e-4
    )


def list_reference_names():
    return [
        name for name, member in vars(reference).items() if inspect.isclass(member) and issubclass(member, api.Detector)
    ]


LAYER_OPTIONS = {"inner": ["block1", "block2"]}
OPTIONS = {"ViM": {"d": 8}, "DICE": {"p": 0.5}, "KNN": {"k": 3}, "OpenMax": {"tailsize": 3, "alpha": 2}}
OPTIONS |= {
    "RankFeat": {"inner": ["block3"]},
    "Gram": LAYER_OPTIONS,
    "MultiMahalanobis": LAYER_OPTIONS,
    "NACUE": LAYER_OPTIONS,
}
OPTIONS |= {"MCD": {"samples": 2}}
UNSUPPORTED_NAMES = ("MCM", "WeightedEBO")


@pytest.fixture(scope="module")
def small_inputs():
    model, images = build_classifier(), create_pixels(60)
    model.head.bias.data -= model(images).mean(0)  # so that it predicts every class
    labels = model(images).argmax(1).numpy()
    return model, ImageSet.from_array("train", images.permute(0, 2, 3, 1).numpy(), labels)


@pytest.mark.parametrize("name", [name for name in list_reference_names() if name not in UNSUPPORTED_NAMES])
def test_adapter_runs_every_pytorch_ood_detector(name, small_inputs):
    model, train = small_inputs
    before = copy.deepcopy(model.state_dict())
    scores = compute_scores(
        fit_detector(PytorchOod(name, **OPTIONS.get(name, {})), model, train), model, create_pixels(8, seed=2)
    )
    assert scores.shape == (8,) and all(torch.equal(before[key], tensor) for key, tensor in model.state_dict().items())


def test_adapter_moves_nested_detector_to_evidence_device(small_inputs, monkeypatch):
    model, train = small_inputs
    detector = fit_detector(PytorchOod("MahalanobisODIN"), model, train)
    monkeypatch.setattr(reference.MahalanobisODIN, "predict", lambda self, x: self._base.mu.sum() + x.sum((1, 2, 3)))
    pixels = create_pixels().to("meta")
    assert detector(Evidence(pixels, pixels, pixels)).shape == (6,)
    nested = detector._detector._base
    assert nested.mu.is_meta and nested.precision.is_meta and next(nested.encoder.parameters()).is_meta


def test_adapter_matches_direct_pytorch_ood_use(small_inputs):
    model, train = small_inputs
    network, images = model.network, create_pixels(8, seed=2)
    loader = [(train.read_pixels(), torch.from_numpy(train.labels))]

    class FirstStage(torch.nn.Module):
        def forward(self, x):
            return network.block1(network.conv1((x - model.mean) / model.std))

    stages = [FirstStage(), torch.nn.Sequential(network.trans1, network.block2)]
    reference_detectors = {
        "SHE": reference.SHE(FeatureExtractor(model), model.head),
        "MultiMahalanobis": reference.MultiMahalanobis(stages),
    }
    for name, reference_detector in reference_detectors.items():
        with torch.no_grad():
            expected = -reference_detector.to("cpu").fit(loader)(images)
        detector = compute_scores(fit_detector(PytorchOod(name, **OPTIONS.get(name, {})), model, train), model, images)
        assert spearmanr(detector, expected).statistic > 0.95
    torch.testing.assert_close(
        NetworkTail(model, "block2")(model.extract_activations(images, ["block2"])["block2"]), model(images)
    )
