"""The training seed changes the weights, and never the images."""

import json

import pytest
import torch
from builders import TinyNet
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset, random_split

QUICK = ("trainer.max_epochs=1", "detectors=[msp]", "limit=40", "ood.test=[uniform]", "cache.max_gb=0")
TINY_MODEL = ("model=custom", f"model.target=builders.{TinyNet.__name__}", "model.size=8")


class SplitInConstructor(LightningDataModule):
    def __init__(self):
        super().__init__()
        pixels = torch.rand(200, 3, 8, 8, generator=torch.Generator().manual_seed(0))
        self.train, self.validation = random_split(TensorDataset(pixels, torch.arange(200) % 3), [0.5, 0.5])

    def train_dataloader(self):
        return DataLoader(self.train, 10)

    def val_dataloader(self):
        return DataLoader(self.validation, 10)


def read_manifest(run):
    return json.loads((run / "manifest.json").read_text())


@pytest.mark.parametrize("data", ["digits", "folder", "custom"])
def test_images_do_not_depend_on_training_seed(run_command, image_directory, tmp_path, data):
    arguments = {
        "digits": [],
        "folder": [f"data.path={image_directory}", *TINY_MODEL],
        "custom": [f"data.target={__name__}.SplitInConstructor", *TINY_MODEL],
    }[data]
    sweep = run_command("train", "-m", f"data={data}", *arguments, *QUICK, "seed=0,1", out=tmp_path)
    first, second = read_manifest(sweep / "0"), read_manifest(sweep / "1")
    assert (first["splits"], first["sets"]) == (second["splits"], second["sets"])
    assert first["weights"] != second["weights"]


def test_stored_split_seed_is_kept_when_data_is_named_again(run_command, tmp_path):
    run = run_command("train", *QUICK, "data.split_seed=3", out=tmp_path / "run")
    repeated = run_command("evaluate", f"run={run}", "data=digits", out=tmp_path / "repeated")
    assert read_manifest(repeated)["sets"] == read_manifest(run)["sets"]
