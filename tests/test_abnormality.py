import numpy as np
import pytest
import torch
from builders import build_classifier, create_pixels, read_results, read_scores
from pytorch_lightning import Trainer
from safetensors.torch import load_file
from scipy.ndimage import gaussian_filter

from oodlab.data.image_set import ImageSet
from oodlab.data.transforms import distortions
from oodlab.detectors import Abnormality
from oodlab.models.classifier import hash_weights
from oodlab.training.abnormal_batches import AbnormalBatchDataset, Mix
from oodlab.training.abnormality import BlueLayersModule, DecoderModule, RedLayersModule
from oodlab.training.batch_datasets import create_loader
from oodlab.training.recipe import Recipe

LABELS = torch.arange(6)
QUICK = ("train", "detectors=[msp,abnormality]", "trainer.max_epochs=3", "ood.test=[letters]")


def create_flat_images(value, count=8):
    return ImageSet.from_array("id", np.full((count, 32, 32, 3), value, np.uint8), np.arange(count) % 5)


def read_state(run, prefix):
    tensors = load_file(run / "model" / "model.safetensors")
    return {name: tensor.tolist() for name, tensor in tensors.items() if name.startswith(prefix)}


@pytest.mark.parametrize("name", distortions.DISTORTIONS)
@pytest.mark.parametrize("shape", [(6, 3, 32, 32), (6, 1, 7, 10)])
def test_distortion_changes_every_image_out_of_place(name, shape):
    torch.manual_seed(0)
    clean = torch.rand(shape)
    distorted = distortions.DISTORTIONS[name](given := clean.clone(), LABELS)
    assert distorted.shape == shape and given.equal(clean)
    assert ((distorted - clean).abs().mean((1, 2, 3)) > 0.02).all()


def test_blur_matches_scipy():
    expected = gaussian_filter(create_pixels().numpy(), (0, 0, 4.5, 4.5), mode="nearest")
    np.testing.assert_allclose(distortions.apply_blur(create_pixels(), LABELS, (4.5, 4.5)), expected, atol=1e-5)


def test_rotation_replaces_symmetric_class_with_noise():
    clean = create_pixels()
    turned = distortions.rotate_images(clean, LABELS, symmetric=[0])
    assert turned[0].std() == pytest.approx(1.04, abs=0.06)
    assert all(any(turned[i].equal(clean[i].rot90(k, (1, 2))) for k in (1, 3)) for i in range(1, 6))


def test_patch_shuffle_preserves_pixel_values():
    shuffled = distortions.shuffle_patches(create_pixels(), LABELS, grids=[4])
    assert shuffled.flatten(1).sort().values.equal(create_pixels().flatten(1).sort().values)


def test_batch_has_configured_mix():
    mix = Mix(6, {"inversion": {"count": 2}, "blur": {"count": 0}}, outliers=1)
    images, is_normal = AbnormalBatchDataset(
        mix, create_flat_images(10), create_flat_images(20), create_flat_images(30), 1
    )[0]
    assert (images[:, 0, 0, 0] * 255).round().tolist() == [10] * 3 + [20] * 3 + [245] * 2 + [30]
    assert is_normal.tolist() == [1] * 6 + [0] * 3


def test_layer_sizes_match_paper(run_command, real_data, tmp_path):
    run_command(
        "train",
        "experiment=abnormality_mnist",
        "limit=200",
        "trainer.max_epochs=1",
        f"data_dir={real_data}",
        out=tmp_path,
    )
    shapes = [np.shape(value) for name, value in sorted(read_state(tmp_path, "detectors").items()) if "weight" in name]
    assert shapes == [(128, 256), (256, 128), (256, 256), (784, 256), (512, 1050), (128, 512), (1, 128)]
    assert set(read_scores(tmp_path)["set"]) == {"id", "omniglot", "notmnist", "cifar10_bw", "gaussian", "uniform"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("network", "layer"), [("densenet", "trans2"), ("mlp", "hidden.1")])
def test_frozen_weights_and_buffers_are_unchanged(network, layer):
    model, detector, recipe = (
        build_classifier(network),
        Abnormality(layer, summarise=True),
        Recipe(epochs=1, optimizer="adamw", lr=0.1),
    )
    detector.attach(model)
    images = ImageSet.from_array("id", create_pixels(8).permute(0, 2, 3, 1).numpy(), np.arange(8) % 5)

    def get_changed_parts(phase, batch):
        before = [hash_weights(part) for part in (model, detector.decoder, detector.red)]
        Trainer(max_epochs=2, accelerator="cpu", barebones=True).fit(phase.train(), create_loader([batch] * 2))
        return [
            a != hash_weights(part) for a, part in zip(before, (model, detector.decoder, detector.red), strict=True)
        ]

    batch = (images.read_pixels(), torch.from_numpy(images.labels))
    assert get_changed_parts(BlueLayersModule(detector, model, recipe), batch) == [True, True, False]
    assert get_changed_parts(DecoderModule(detector, model.train(), recipe), batch) == [False, True, False]
    batch = AbnormalBatchDataset(Mix(4, {"noise": {"count": 4}}), images, images, None, 1)[0]
    assert get_changed_parts(RedLayersModule(detector, model.train(), recipe), batch) == [False, False, True]


@pytest.fixture(scope="module")
def run(run_command, tmp_path_factory):
    return run_command(*QUICK, out=tmp_path_factory.mktemp("abnormality"))


def test_module_beats_msp_and_reloads_identically(run_command, run, tmp_path):
    auroc = read_results(run)["auroc"]
    assert auroc["abnormality", "letters"] > max(90, auroc["msp", "letters"])
    assert read_scores(run_command("evaluate", f"run={run}", out=tmp_path)).equals(read_scores(run))


def test_red_layers_retrain_on_stored_decoder_with_outliers(run_command, run, tmp_path):
    run_command(
        "train", f"run={run}", "abnormality=paper", "abnormality.outliers=symbols", "trainer.max_epochs=3", out=tmp_path
    )
    for blue in ("network", "detectors.abnormality.decoder"):
        assert read_state(tmp_path, blue) == read_state(run, blue) != {}
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["red_layers.ckpt"]
    assert read_results(tmp_path)["auroc"]["abnormality", "letters"] > 90


def test_finished_classifier_is_unchanged(run_command, demo_run, tmp_path):
    run_command(*QUICK, f"weights={demo_run}/checkpoints/classifier.ckpt", out=tmp_path)
    assert read_scores(tmp_path)["msp"].equals(read_scores(demo_run)["msp"][: len(read_scores(tmp_path))])


@pytest.mark.parametrize("phase", [BlueLayersModule, RedLayersModule])
def test_phase_resume_is_exact(run_command, run_interrupted, run, tmp_path, phase):
    run_interrupted(phase, *QUICK, out=tmp_path / "run")
    run_command("train", f"resume={tmp_path / 'run'}", out=tmp_path / "unused")
    assert read_state(tmp_path / "run", "") == read_state(run, "")


@pytest.mark.parametrize("argument", ["+trainer.gradient_clip_val=0.1", "abnormality.red.epochs=1"])
def test_setting_without_effect_is_refused_on_finished_module(run_failing_command, run, tmp_path, argument):
    assert "has no effect" in run_failing_command("train", f"resume={run}", argument, out=tmp_path)
    assert not (tmp_path / "config.yaml").exists()


def test_red_layers_restart_after_blue_layers_change(run_command, run, tmp_path, capsys):
    run_command("train", f"resume={run}", "trainer.max_epochs=4", out=tmp_path)
    printed = capsys.readouterr().err
    assert "Resuming the classifier" in printed and "Resuming the red" not in printed


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("abnormality.layer=nope", "no layer 'nope'"),
        ("+abnormality.distortions.smudge.count=3", "Unknown distortion 'smudge'"),
        ("abnormality.distortions.blur.sigma=3", "Invalid parameter in abnormality.distortions"),
        ("abnormality.outliers=letters", "also in the test set"),
        ("abnormality.outliers=missing", "Unknown OOD set"),
    ],
)
def test_invalid_config_fails_before_training(run_failing_command, tmp_path, argument, message):
    assert message in run_failing_command(*QUICK, argument, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_decoder_supports_mixed_precision(run_command, tmp_path):
    small = ("model=wrn_40_4", "model.options.depth=10", "model.options.widen=1", "trainer.precision=bf16-mixed")
    run_command(*QUICK, *small, "limit=64", "abnormality.least_steps=3", out=tmp_path)
    assert read_scores(tmp_path)["abnormality"].nunique() > 100


def test_untrained_module_is_rejected(run_failing_command, demo_run, tmp_path):
    assert "not been trained" in run_failing_command(
        "evaluate", f"run={demo_run}", "detectors=[abnormality]", out=tmp_path
    )
