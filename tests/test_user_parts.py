"""Users' own losses, optimizers, schedules, transforms, callbacks, loggers, modules and data modules."""

import logging
import re
import shlex
import sys
import warnings
from types import SimpleNamespace

import lightning
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
import user_parts
import wandb
from builders import find_documented_files, read_results, read_scores, read_wandb_runs
from conftest import ROOT
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

import oodlab
from oodlab.training.samplers import Epoch
from oodlab.training.user_datamodule import ShardedLoader

GUIDE = (ROOT / "docs/lightning.md").read_text()
SMALL = ("detectors=[msp]", "ood.test=[uniform]")
QUICK = ("train", *SMALL, "limit=96", "model.options.widths=[16,16]", "model.recipe.batch_size=32")
ABNORMALITY = ("detectors=[abnormality]", "abnormality.least_steps=2")
RECORDER = "+callbacks.recorder._target_=user_parts.Recorder"
USER_DATA = ("data=custom", "data.target=my_lightning.Digits", "data.mean=0.3", "data.std=0.4")
USER_MODEL = ("model=custom", "model.target=my_lightning.Network")
ROTATION = "model.recipe.transform={_target_:torchvision.transforms.v2.RandomRotation,degrees:20}"


def read_weights(run):
    return load_file(run / "model/model.safetensors")


def read_log(run):
    (path,) = run.glob("logs/*/metrics.csv")
    return pd.read_csv(path)


def get_events(kind):
    return [event[1:] for event in user_parts.EVENTS if event[0] == kind]


def interrupt_at(module_name, step):
    return f"+callbacks.stop={{_target_:user_parts.Interrupter,module_name:{module_name},step:{step}}}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, content in find_documented_files(GUIDE).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_lightning", raising=False)
    user_parts.EVENTS.clear()


def test_documented_commands_run(run_command, tmp_path, capsys):
    commands = "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.S)).replace("\\\n", "").splitlines()
    runs = [
        run_command(*shlex.split(command, comments=True)[1:], "trainer.max_epochs=3", out=tmp_path / str(index))
        for index, command in enumerate(commands)
    ]
    assert [read_results(run, "misclassification")["test_error"].max() < 25 for run in runs] == [True] * 3
    auroc = float(re.search(r"Pooled AUROC: (\S+)", capsys.readouterr().out)[1])
    assert auroc == pytest.approx(read_results(runs[0])["auroc"]["auto", "All"])
    events = EventAccumulator(str(runs[0] / "logs/tensorboard")).Reload()
    assert len(events.Scalars("val_acc")) == 3 and events.Scalars("ood/auto/All/auroc")[0].value == pytest.approx(auroc)
    assert read_log(runs[1]).filter(like="lr-RMSprop").count().sum() > 0


def test_user_loss_is_used_in_every_phase(run_command, demo_run, tmp_path):
    losses = [f"+abnormality.{phase}.loss._target_=user_parts.ZeroLoss" for phase in ("decoder", "red")]
    frozen = ("train", f"run={demo_run}", "limit=96", "ood.test=[uniform]", *ABNORMALITY, "trainer.max_epochs=1")
    log = read_log(run_command(*frozen, *losses, out=tmp_path / "frozen"))
    assert log["decoder/loss"].max() == log["red layers/loss"].max() == 0
    run = run_command(*QUICK, "+model.recipe.loss._target_=user_parts.ZeroLoss", out=tmp_path / "classifier")
    assert read_log(run)["classifier/loss"].max() == 0


@pytest.mark.parametrize(("interval", "expected"), [("epoch", [1, 1, 0.5]), ("step", [1, 0.5, 0.125])])
def test_user_optimizer_and_schedule_interval(run_command, tmp_path, interval, expected):
    run_command(
        *QUICK,
        "trainer.max_epochs=3",
        "+model.recipe.optimizer._target_=torch.optim.RMSprop",
        "model.recipe.lr=0.004",
        "model.recipe.schedule={_target_:torch.optim.lr_scheduler.StepLR,_partial_:true,step_size:2,gamma:0.5}",
        f"model.recipe.schedule_interval={interval}",
        RECORDER,
        out=tmp_path / "run",
    )
    assert get_events("lr") == [(pytest.approx(0.004 * factor), "RMSprop") for factor in expected]


def test_transform_is_applied_and_resumes_exactly_with_workers(run_command, run_failing_command, tmp_path):
    arguments = (*QUICK, "trainer.max_epochs=3")
    plain = run_command(*arguments, out=tmp_path / "plain")
    rotated = run_command(*arguments, ROTATION, out=tmp_path / "rotated")
    assert not read_scores(plain).equals(read_scores(rotated))
    run_failing_command(*arguments, ROTATION, interrupt_at("ClassifierModule", 4), out=tmp_path / "resumed")
    assert "trust_code=true" in run_failing_command("train", "resume=resumed", out=tmp_path / "unused")
    run_command("train", "resume=resumed", "trust_code=true", "num_workers=1", out=tmp_path / "unused")
    torch.testing.assert_close(read_weights(tmp_path / "resumed"), read_weights(rotated), atol=0, rtol=0)


def test_each_phase_gets_new_callbacks_and_early_stopping_is_final(run_command, run_failing_command, tmp_path, capsys):
    stopping = ("callbacks=[early_stopping]", "callbacks.early_stopping.patience=1")
    arguments = (*QUICK, *ABNORMALITY, *stopping, "callbacks.early_stopping.min_delta=100", RECORDER)
    run_failing_command(*arguments, interrupt_at("RedLayersModule", 3), out=tmp_path / "run")
    run_command("train", "resume=run", "trust_code=true", out=tmp_path / "unused")
    assert [name for name, _ in get_events("train")] == ["BlueLayersModule", "RedLayersModule", "RedLayersModule"]
    assert [name for name, _ in get_events("test")] == ["OodTestModule"]
    epochs = [torch.load(path)["epoch"] for path in (tmp_path / "run/checkpoints").glob("*.ckpt")]
    assert epochs == [1, 1]


def test_monitored_checkpoint_selects_tested_weights(run_command, run_failing_command, tmp_path):
    """With mode=max the first epoch is the best, so it differs from the last."""
    arguments = (*QUICK, "trainer.max_epochs=3", "callbacks=[model_checkpoint]", "callbacks.model_checkpoint.mode=max")
    run_failing_command(*arguments, interrupt_at("ClassifierModule", 7), out=tmp_path / "run")
    (tmp_path / "run").rename(run := tmp_path / "moved")
    run_command("train", "resume=moved", "trust_code=true", out=tmp_path / "unused")
    (best_path,) = run.glob("checkpoints/classifier/*.ckpt")
    best = torch.load(best_path)
    assert best["epoch"] == 0
    for name in ("network.fc.weight", "network.fc.bias"):
        assert read_weights(run)[name].equal(best["state_dict"][f"classifier.{name}"])


def test_trainer_test_returns_metrics_and_user_loggers_receive_them(run_command, tmp_path, monkeypatch):
    returned, test = [], pl.Trainer.test
    monkeypatch.setattr(pl.Trainer, "test", lambda *args, **kwargs: returned.extend(test(*args, **kwargs)))
    loggers = ("+logger._target_=user_parts.ListLogger", "+logger.second._target_=user_parts.ListLogger")
    run = run_command(*QUICK, "trainer.max_epochs=1", *loggers, out=tmp_path / "run")
    expected = pytest.approx(read_results(run)["auroc"]["msp", "uniform"])
    assert returned[0]["ood/msp/uniform/auroc"] == expected
    logged = [
        metrics["ood/msp/uniform/auroc"] for metrics, _ in get_events("metrics") if "ood/msp/All/auroc" in metrics
    ]
    assert logged == [expected] * 2 and get_events("config")[0][0]["limit"] == 96


def test_resumed_run_continues_wandb_run_and_csv_log(run_command, run_failing_command, tmp_path, request):
    request.addfinalizer(wandb.teardown)
    arguments = (*QUICK, "trainer.max_epochs=3", "logger=wandb", interrupt_at("ClassifierModule", 4))
    run_failing_command(*arguments, out=(run := tmp_path / "run"))
    run_command("train", "resume=run", "trust_code=true", out=tmp_path / "unused")
    first, second = read_wandb_runs(run)
    assert first["id"] == second["id"]
    assert read_log(run).dropna(subset="classifier/loss")["epoch"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("data", [("model.mean=0.6", "model.std=0.1"), USER_DATA], ids=["builtin data", "user data"])
def test_user_module_has_same_accuracy_in_test_as_in_own_validation(run_command, tmp_path, data):
    settings = ("detectors=[msp]", "split=val", "ood.validation=symbols", "trainer.max_epochs=3")
    run = run_command("train", *USER_MODEL, *data, *settings, out=tmp_path / "run")
    accuracy = 1 - read_results(run, "misclassification")["test_error"].iloc[0] / 100
    assert accuracy == pytest.approx(read_log(run)["val_acc"].dropna().iloc[-1], abs=1e-6) and accuracy > 0.8


def test_builtin_module_trains_on_user_data_with_its_splits(run_command, tmp_path):
    run = run_command("train", *USER_DATA, "model=mlp", *SMALL, "trainer.max_epochs=3", out=tmp_path / "run")
    module = sys.modules["my_lightning"].Digits(400)
    module.setup("test")
    images, labels = next(iter(module.test_dataloader()))
    verdicts = oodlab.Guard.load(run).predict((images * 0.4 + 0.3).clamp(0, 1))
    accuracy = sum(verdict.label == str(int(label)) for verdict, label in zip(verdicts, labels, strict=True)) / 4
    assert accuracy == pytest.approx(100 - read_results(run, "misclassification")["test_error"].iloc[0])
    assert accuracy > 85 and len(oodlab.Guard.load(run).calibration.scores) == 150


def test_lightning_package_classes_and_dictionary_batches(run_command, tmp_path):
    run = run_command(
        "train",
        *("data=custom", "data.target=user_parts.UnifiedDigits", "model.target=user_parts.UnifiedNetwork"),
        *("model.mean=0.3", "model.std=0.4", *SMALL, "trainer.max_epochs=2"),
        "+callbacks.best={_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:val_loss}",
        "+logger._target_=lightning.pytorch.loggers.TensorBoardLogger",
        out=tmp_path / "run",
    )
    (batch, class_count), data = get_events("batch")[0], user_parts.UnifiedDigits()
    data.setup("fit")
    expected = torch.stack([(data.samples[int(name)]["image"] - 0.3) / 0.4 for name in batch["name"]])
    torch.testing.assert_close(batch["image"], expected)
    validated = {int(name) - 600 for batch, _ in get_events("validation") for name in batch["name"]}
    tested = set(read_scores(run).query("set == 'id'")["id"].astype(int))
    assert class_count == 10 and (len(validated), len(tested)) == (90, 120) and validated.isdisjoint(tested)
    assert read_results(run, "misclassification")["test_error"].iloc[0] < 30
    assert list(run.glob("checkpoints/classifier/*.ckpt")) and list(run.rglob("events.out.*"))
    assert user_parts.UnifiedNetwork.__bases__ == (lightning.LightningModule,)


def test_user_module_and_data_match_under_ddp_and_on_resume(run_command, run_failing_command, tmp_path):
    abnormality = (*ABNORMALITY, "abnormality.layer=layers.2", "ood.test=[uniform]", "limit=256")
    arguments = ("train", *USER_DATA, *USER_MODEL, *abnormality, "trainer.max_epochs=2", "callbacks=[model_checkpoint]")
    arguments += ("callbacks.model_checkpoint.monitor=decoder/validation_loss",)
    single = read_weights(run_command(*arguments, out=tmp_path / "single"))
    run_failing_command(*arguments, interrupt_at("Network", 5), out=tmp_path / "resumed")
    run_command("train", "resume=resumed", "trust_code=true", out=tmp_path / "unused")
    torch.testing.assert_close(read_weights(tmp_path / "resumed"), single, atol=0, rtol=0)
    parallel = read_weights(run_command(*arguments, "trainer=ddp", "trainer.accelerator=cpu", out=tmp_path / "ddp"))
    for name in ("network.layers.1.weight", "network.layers.3.weight"):
        torch.testing.assert_close(parallel[name], single[name], atol=1e-4, rtol=0)


def test_template_module_with_tutorial_data_module(run_command, run_failing_command, tmp_path):
    arguments = (
        *("train", *SMALL, "trainer.max_epochs=4", "logger=tensorboard", "data.detect_near_duplicates=false", RECORDER),
        *("data=custom", "data.target=user_parts.TutorialDigits", "model.target=user_parts.TemplateModule"),
        "+model.options.net={_target_:torch.nn.Linear,in_features:64,out_features:10}",
        "+model.options.optimizer={_target_:torch.optim.SGD,_partial_:true,lr:1.0}",
    )
    run_failing_command(*arguments, interrupt_at("TemplateModule", 9), out=(run := tmp_path / "run"))
    run_command("train", "resume=run", "trust_code=true", out=tmp_path / "unused")
    assert [rate for rate, _ in get_events("lr")] == [1, 1, 0.5, 0.5, 0.25]
    trained, validated = ({row for rows, _ in get_events(kind) for row in rows} for kind in ("trained", "validated"))
    assert (len(trained), len(validated)) == (301, 100) and trained.isdisjoint(validated)
    assert (read_scores(run)["set"] == "id").sum() == 100
    assert oodlab.Guard.load(run, trust_code=True).classifier.network.net.in_features == 64


def test_sharded_loader_length_excludes_a_skipped_batch(monkeypatch):
    monkeypatch.setattr("oodlab.distributed._world_size", 2)
    datamodule = SimpleNamespace(source=SimpleNamespace(limit=None), get_epoch=lambda: Epoch(0, 0))
    loader = ShardedLoader(DataLoader(TensorDataset(torch.zeros(9), torch.arange(9)), 4), datamodule)
    assert [batch[1].tolist() for batch in loader] == [[0, 2], [4, 6]] and len(loader) == 2


def test_loss_function_and_numpy_schedule(run_command, tmp_path):
    parts = ("model.recipe.loss={_target_:torch.nn.functional.cross_entropy,_partial_:true,reduction:sum}",)
    parts += ("+model.recipe.schedule._target_=user_parts.NumpyLR", "callbacks=[model_checkpoint]")
    run = run_command(*QUICK, *parts, "trainer.max_epochs=2", out=tmp_path / "run")
    assert read_log(run)["classifier/loss"].min() > 32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data=custom data.target=my_lightning.Digits model=mlp", "Set data.mean and data.std"),
        (f"{' '.join(USER_DATA)} model=mlp data.std=1", "not within [0, 1]"),
        (f"{' '.join(USER_DATA)} model=densenet", "model.size"),
        (f"{' '.join(USER_DATA)} model=mlp model.recipe.batch_size=8", "batch_size has no effect"),
        (f"{' '.join(USER_MODEL)} model.recipe.lr=0.1", "model.recipe.lr has no effect"),
        ("model.recipe.transform={_target_:torchvision.transforms.v2.Normalize,mean:[0.3],std:[0.4]}", "unnormalized"),
        ("+model.recipe.optimizer={_target_:torch.optim.SGD,momentun:0.5}", "momentum"),
        ("detectors=[abnormality] +abnormality.decoder.loss._target_=nothing.Here", "decoder.loss has no effect"),
        (f"{' '.join(USER_MODEL)} --config-dir conf experiment=focal", "model.recipe.loss has no effect"),
        ("model.recipe.schedule_interval=step", "schedule_interval has no effect"),
        ("callbacks=[early_stopping] callbacks.early_stopping.monitor=val/los", "val/loss"),
    ],
)
def test_invalid_user_part_gives_one_message(run_failing_command, tmp_path, arguments, message):
    assert message in run_failing_command("train", "ood.test=[uniform]", *arguments.split(), out=tmp_path / "run")


def test_stored_config_cannot_call_unlisted_functions(run_command, run_failing_command, tmp_path):
    run = run_command(*QUICK, "trainer.max_epochs=1", out=tmp_path / "run")
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("callbacks: {}", "callbacks: {x: {_target_: torch.load, f: x.pt}}"))
    assert "import and run 'torch.load'" in run_failing_command("train", "resume=run", out=tmp_path / "other")


def test_interpolated_keys_are_valid(run_command, tmp_path):
    keys = ("+rate=0.02", "model.recipe.lr=${rate}", "+name=mine", "hydra.run.dir=${name}")
    run_command(*QUICK, "trainer.max_epochs=1", "trainer.log_every_n_steps=1", *keys)
    assert read_log(tmp_path / "mine")["classifier/lr"].max() == pytest.approx(0.02)


@pytest.mark.parametrize(("preset", "step_count"), [("default", 10), ("fdr", 0), ("profiler", 24)])
def test_debug_presets(run_command, tmp_path, caplog, monkeypatch, preset, step_count):
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    run = run_command(*QUICK[:-1], "model.recipe.batch_size=4", f"debug={preset}", out=tmp_path / "run")
    assert sum(torch.load(path)["global_step"] for path in run.glob("checkpoints/*.ckpt")) == step_count
    assert ("Profiler Report" in caplog.text) == (preset == "profiler") and (run / "results.csv").exists()


def test_python_api_can_be_silenced_and_restores_warning_filters(tmp_path, capsys, caplog):
    oodlab.run(*QUICK, "trainer.max_epochs=1", out=tmp_path / "verbose")
    assert "Training on" in capsys.readouterr().err
    filters = list(warnings.filters)
    with caplog.at_level(logging.WARNING, "oodlab"):
        oodlab.run(*QUICK, "trainer.max_epochs=1", out=tmp_path / "quiet")
    assert capsys.readouterr().err == "" and warnings.filters == filters
