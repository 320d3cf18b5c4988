"""The options of the loss and the quick recipe's parts."""

import numpy as np
import pytest
import torch
from builders import build_classifier, create_pixels, read_results, read_scores, wrap_network
from pytorch_ood.loss import LogitNorm, OutlierExposureLoss
from safetensors.torch import load_file

from oodlab.data.image_set import ImageSet
from oodlab.data.transforms.augmentation import crop_and_flip
from oodlab.detectors import Abnormality
from oodlab.models.fusion import optimize_for_inference
from oodlab.models.networks.quick_net import PatchWhitening, QuickNet
from oodlab.training.abnormality import BlueLayersModule
from oodlab.training.batch_datasets import LabeledBatchDataset
from oodlab.training.classifier import ClassifierModule
from oodlab.training.losses import compute_classification_loss
from oodlab.training.muon import Muon, orthogonalize_matrix
from oodlab.training.recipe import Recipe
from oodlab.training.samplers import Epoch, ShuffledBatchSampler

QUICK = ("train", "trainer.max_epochs=2", "limit=200", "detectors=[msp]", "ood.test=[letters]")
QUICK_NET = ("model=quick_net", "model.options.widths=[8,8]", "model.size=8", "model.recipe.batch_size=20")
DENSENET = ("model=densenet", "model.options.depth=16", "model.options.growth=2", "limit=128")


def build_recipe(**options):
    return Recipe(epochs=1, optimizer="sgd", lr=0.1, **options)


def create_logits_and_labels():
    torch.manual_seed(0)
    return 4 * torch.randn(12, 7), torch.randint(7, (12,))


def test_outlier_exposure_matches_pytorch_ood():
    logits, labels = create_logits_and_labels()
    labels[4:] = -1
    each = OutlierExposureLoss(alpha=0.3, reduction="none")(logits, labels)
    # The paper averages over known images and over outliers apart; pytorch-ood's own mean pools them.
    expected = each[:4].mean() + each[4:].mean()
    torch.testing.assert_close(
        compute_classification_loss(logits, labels[:4], build_recipe(outlier_weight=0.3)), expected
    )


def test_logit_norm_matches_pytorch_ood():
    logits, labels = create_logits_and_labels()
    expected = LogitNorm(t=0.04)(logits, labels)
    torch.testing.assert_close(compute_classification_loss(logits, labels, build_recipe(logit_norm=0.04)), expected)


def test_joint_phase_outliers_train_classifier_but_not_decoder():
    model, detector = build_classifier("mlp"), Abnormality("hidden.1")
    detector.attach(model)

    def compute_gradients(gray_level):
        outliers = ImageSet.from_array("flat", np.full((3, 32, 32, 3), gray_level, np.uint8))
        phase = BlueLayersModule(detector, model, build_recipe(outlier_count=2), outliers=outliers)
        loss = phase.compute_loss(create_pixels(), torch.zeros(6).long())
        return torch.autograd.grad(loss, [model.head.weight, next(detector.decoder.parameters())])

    (head, decoder), (other_head, other_decoder) = compute_gradients(0), compute_gradients(255)
    assert torch.allclose(decoder, other_decoder) and not torch.allclose(head, other_head, atol=1e-3)


@pytest.fixture(scope="module")
def exposed_run(run_command, tmp_path_factory):
    arguments = ("detectors=[msp]", "ood.test=[letters]", "model.recipe.outliers=symbols", "trainer.max_epochs=5")
    return run_command("train", *arguments, out=tmp_path_factory.mktemp("exposed"))


def test_outlier_exposure_improves_auroc(run_command, exposed_run, tmp_path):
    plain = run_command("train", "detectors=[msp]", "ood.test=[letters]", "trainer.max_epochs=5", out=tmp_path)
    assert read_results(exposed_run)["auroc"]["msp", "letters"] > read_results(plain)["auroc"]["msp", "letters"] + 3


def test_training_outliers_are_rejected_as_test_set(run_failing_command, exposed_run, tmp_path):
    assert "was trained or tuned on" in run_failing_command(
        "evaluate", f"run={exposed_run}", "ood.test=[symbols]", out=tmp_path
    )


def test_outlier_path_is_recorded_as_absolute(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("flat.npz", images=np.full((3, 10, 12, 3), 99, np.uint8))
    run = run_command(*QUICK, "model.recipe.outliers=flat.npz", out=tmp_path / "run")
    assert str(tmp_path / "flat.npz") in (run / "config.yaml").read_text()


def test_finished_classifier_rejects_new_loss_options(run_command, run_failing_command, exposed_run, tmp_path):
    arguments = ("train", f"run={exposed_run}", "detectors=[msp,abnormality]", "trainer.max_epochs=1")
    assert "has no effect" in run_failing_command(*arguments, "model.recipe.logit_norm=0.04", out=tmp_path / "refused")
    assert read_scores(run_command(*arguments, out=tmp_path / "run"))["msp"].equals(read_scores(exposed_run)["msp"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.recipe.outliers=letters", "also in the test set"),
        ("model.recipe.outliers=missing", "Unknown OOD set"),
        ("model.recipe.outliers=symbols model.trainable=head", "needs model.trainable=all"),
        ("model.recipe.logit_norm=0.04 model.trainable=head", "needs model.trainable=all"),
        ("model.recipe.logit_norm=true", "logit_norm=True: Input should be a valid number"),
        ("model.recipe.label_smoothing=1", "less than 1"),
        ("model.recipe.outlier_count=0", "greater than or equal to 1"),
        ("detectors=[abnormality] +abnormality.red.logit_norm=1", "only model.recipe"),
    ],
)
def test_invalid_loss_options_fail_before_training(run_failing_command, tmp_path, arguments, message):
    assert message in run_failing_command(*QUICK, *arguments.split(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "settings",
    [(*QUICK_NET, "model.recipe.outliers=symbols", "model.recipe.logit_norm=0.1", "model.recipe.flip=true"), DENSENET],
    ids=["quick_net", "densenet"],
)
def test_resume_is_exact(run_command, run_interrupted, tmp_path, settings):
    arguments = (*QUICK, *settings, "trainer.max_epochs=3", "trainer.precision=bf16-mixed")
    reference_run = run_command(*arguments, out=tmp_path / "reference_run")
    run_interrupted(ClassifierModule, *arguments, out=tmp_path / "cut")
    run_command("train", f"resume={tmp_path / 'cut'}", out=tmp_path / "unused")
    weights = [load_file(run / "model" / "model.safetensors") for run in (reference_run, tmp_path / "cut")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_fast_recipe_learns_digits(run_command, tmp_path):
    wider = ("model.options.widths=[32,32]", "model.recipe.batch_size=100", "model.recipe.crop_padding=0")
    run = run_command("train", *QUICK_NET, *wider, "detectors=[msp]", "ood.test=[]", out=tmp_path)
    assert (read_scores(run).label == read_scores(run).prediction).mean() > 0.9


def test_quick_net_is_traceable_with_orthonormal_whitening():
    assert isinstance(optimize_for_inference(wrap_network(QuickNet(5, widths=[8, 8]))), torch.fx.GraphModule)
    filters = PatchWhitening(3).filters.flatten(1)[:12]
    torch.testing.assert_close(filters @ filters.T, torch.eye(12))


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_orthogonalization_approximates_svd(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize_matrix(matrix) - left @ right, 2) < 0.35


def test_muon_preserves_filter_norm_and_matches_sgd_elsewhere():
    torch.manual_seed(0)
    filters, bias = torch.randn(4, 3, 3, 3), torch.randn(4)
    start, twin = filters.clone(), bias.clone()
    muon = Muon([{"params": [filters], "orthogonal": True}, {"params": [bias], "weight_decay": 0.2}], 0.1, 0.7)
    sgd = torch.optim.SGD([twin], 0.1, 0.7, weight_decay=0.2, nesterov=True)
    for _ in range(3):
        filters.grad, bias.grad = torch.ones_like(filters), torch.randn(4)
        twin.grad = bias.grad.clone()
        muon.step()
        sgd.step()
    torch.testing.assert_close((bias, filters.norm()), (twin, start.norm()))
    assert filters.sum() < start.sum() - 1


def test_edge_padding_adds_no_black():
    assert crop_and_flip(torch.ones(20, 1, 4, 4), 2, True, "edge").all()


def test_alternating_flips_cover_both_orientations():
    images = ImageSet.from_array("pairs", np.arange(20, dtype=np.uint8).reshape(10, 1, 2, 1), np.arange(10))
    module = ClassifierModule(build_classifier("mlp"), build_recipe(flip=True, alternate_flips=True))
    dataset, epochs = LabeledBatchDataset(images, alternate_flips=True), iter([Epoch(0, 5), Epoch(1, 6)])
    sampler = ShuffledBatchSampler(10, 5, epochs.__next__)
    left_pixels = [255 * module.build_inputs(dataset[request][0])[:, 0, 0, 0] for request in [*sampler, *sampler]]
    assert sorted(torch.cat(left_pixels).round().tolist()) == list(range(20))
