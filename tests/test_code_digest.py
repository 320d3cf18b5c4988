"""The cache and stored fits are invalidated by edits to user code, and by nothing else."""

import importlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from builders import build_classifier, create_pixels, read_scores, wrap_network
from torch import nn

from oodlab import Guard, OodlabError
from oodlab.data.image_set import ImageSet
from oodlab.detectors import KNN
from oodlab.models import code_digest
from oodlab.models.code_digest import compute_code_digest
from oodlab.scoring.cache import Cache
from oodlab.scoring.fit_data import collect_fit_data, fit_detectors
from oodlab.scoring.saved_model import load_model, save_model
from oodlab.scoring.shared_pass import SharedPass

# Each limit is too high to affect the example images' logits, so only the digest can reveal an edit.
SOURCES = {
    "edited_network": """
import functools, torch, edited_helpers
from torch import nn
from edited_helpers import get_imported_limit

GLOBAL_LIMIT = 101.0

@functools.cache
def get_cached_limit():
    return 102.0

def build_closure(limit):
    return lambda: limit

class Base(nn.Module):
    class_limit = 103.0

    @property
    def property_limit(self):
        return 104.0

class Network(Base):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc = nn.Linear(3072, 5)
        self.limit, self.options, self.tensor = 105.0, {"limit": [106.0], "modes": {"a", "b", "c"}}, torch.tensor(107.0)
        self.register_buffer("buffer", torch.tensor(108.0), persistent=False)
        self.closure = build_closure(109.0)

    @torch.autocast("cpu", enabled=False)
    def forward(self, x, default_limit=110.0):
        from edited_lazy import LAZY_LIMIT

        limit = sum([
            111.0, GLOBAL_LIMIT, get_cached_limit(), self.class_limit, self.property_limit, self.limit, default_limit,
            self.options["limit"][0], self.tensor, self.buffer, self.closure(), get_imported_limit(), LAZY_LIMIT,
            getattr(edited_helpers, "MODULE" + "_LIMIT"),
        ])
        return self.fc(x.flatten(1).clamp(max=limit))
""",
    "edited_helpers": "MODULE_LIMIT = 112.0\n\ndef get_imported_limit():\n    return 113.0\n",
    "edited_lazy": "LAZY_LIMIT = 114.0\n",
    "edited_detector": """
from torch import Tensor, cdist
from oodlab.detectors import FittedDetector, Needs

class NearestMean(FittedDetector):
    means: Tensor
    needs = Needs(moments=("features",))

    def fit(self, fit_data):
        self.means = 1 * fit_data.moments["features"].class_means

    def forward(self, evidence):
        return -cdist(evidence.features.double(), self.means).amin(1)
""",
}


@pytest.fixture
def import_edited(tmp_path, monkeypatch):
    """Writes `SOURCES` with `old` replaced by `new`, and imports the module `name` again."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def import_module(name, old="", new=""):
        for module_name, source in SOURCES.items():
            (tmp_path / f"{module_name}.py").write_text(source.replace(old, new))
            monkeypatch.delitem(sys.modules, module_name, raising=False)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return import_module


@pytest.mark.parametrize("limit", range(101, 115))
def test_cache_misses_after_edit(limit, import_edited, tmp_path):
    cache, pixels = Cache(tmp_path / "cache", 1e9), 1000 * create_pixels()
    before = SharedPass(wrap_network(import_edited("edited_network").Network()), cache=cache)(pixels).logits
    edited = wrap_network(import_edited("edited_network", f"{limit}.0", "500.0").Network())
    expected = edited(pixels).detach()
    assert not torch.allclose(before, expected, atol=1)
    torch.testing.assert_close(SharedPass(edited, cache=cache)(pixels).logits, expected, atol=0.01, rtol=1e-4)


def test_cache_hits_after_comment_edit(import_edited, tmp_path, network_passes):
    for edit in ((), ("class Base", "# A comment\n\nclass Base")):
        model = wrap_network(import_edited("edited_network", *edit).Network())
        SharedPass(model, cache=Cache(tmp_path / "cache", 1e9))(create_pixels())
    assert len(network_passes) == 1


def test_digest_is_equal_across_processes(import_edited, tmp_path):
    network = import_edited("edited_network").Network()
    importlib.import_module("edited_lazy")
    script = (
        "import edited_lazy, edited_network; from oodlab.models.code_digest import compute_code_digest;"
        "print(compute_code_digest(edited_network.Network()))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.strip() == compute_code_digest(network)


def test_digest_covers_hooks_and_patched_library_classes(monkeypatch):
    network = nn.Sequential(nn.ReLU())
    digests = [compute_code_digest(network)]
    for limit in (1, 2):
        monkeypatch.setattr(nn.ReLU, "forward", lambda self, x, limit=limit: x.clamp(0, limit))
        digests.append(compute_code_digest(network))
    network.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert len({*digests, compute_code_digest(network)}) == 4


def test_digest_covers_source_of_installed_package(tmp_path, monkeypatch):
    (directory := tmp_path / "site-packages" / "installed_package").mkdir(parents=True)
    (directory / "__init__.py").write_text("class Network: ...")
    monkeypatch.syspath_prepend(directory.parent)
    network, digests = importlib.import_module("installed_package").Network(), set()
    for limit in (1, 2):
        (directory / "helpers.py").write_text(f"LIMIT = {limit}")
        code_digest.hash_package_source.cache_clear()
        code_digest._identify_package.cache_clear()
        digests.add(compute_code_digest(network))
    assert len(digests) == 2


def test_digest_of_oversized_object_graph_never_matches(monkeypatch):
    monkeypatch.setattr(code_digest, "MAX_OBJECT_COUNT", 10)
    assert compute_code_digest([0] * 10) != compute_code_digest([0] * 10)


def fit_and_save(directory, model, detector):
    images = ImageSet.from_array("train", create_pixels(20).permute(0, 2, 3, 1).numpy(), np.arange(20) % 5)
    detector.attach(model)
    fit_detectors([detector], collect_fit_data([detector.needs], model, images))
    save_model(directory, model, {"detector": detector})


def is_stored_fit_reusable(directory, network=None):
    detector = load_model(directory, network, trust_code=True).detectors["detector"]
    return detector.is_reusable(detector.with_settings(), [], [])


def test_stored_fit_is_stale_after_network_edit(import_edited, tmp_path):
    fit_and_save(tmp_path, wrap_network(import_edited("edited_network").Network()), KNN())
    assert is_stored_fit_reusable(tmp_path, import_edited("edited_network").Network())
    assert not is_stored_fit_reusable(tmp_path, import_edited("edited_network", "113.0", "0.1").Network())


def test_stale_fit_stays_stale_when_saved_again(import_edited, tmp_path):
    fit_and_save(tmp_path, build_classifier("mlp"), import_edited("edited_detector").NearestMean())
    assert is_stored_fit_reusable(tmp_path)
    import_edited("edited_detector", "1 * ", "2 * ")
    save_model(tmp_path, *load_model(tmp_path, trust_code=True)[:2])
    assert not is_stored_fit_reusable(tmp_path)


@pytest.mark.parametrize("is_built_in", [True, False])
def test_format_1_fit_is_reusable_only_if_built_in(is_built_in, import_edited, tmp_path):
    model = wrap_network(import_edited("edited_network").Network())
    fit_and_save(tmp_path, model, KNN() if is_built_in else importlib.import_module("edited_detector").NearestMean())
    description = json.loads((tmp_path / "model.json").read_text())
    del description["code_digests"]
    (tmp_path / "model.json").write_text(json.dumps(description | {"format": 1}))
    assert is_stored_fit_reusable(tmp_path, model.network) == is_built_in


def test_run_refits_edited_detector(import_edited, run_command, demo_run, tmp_path):
    def evaluate(name, run, *overrides):
        arguments = (f"run={run}", "trust_code=true", "limit=40", "cache.max_gb=0", "ood.test=[uniform]", *overrides)
        return read_scores(run_command("evaluate", *arguments, out=tmp_path / name))["custom"]

    overrides = ("detectors=[msp]", "+detectors.custom._target_=edited_detector.NearestMean", "guard.detector=custom")
    import_edited("edited_detector")
    before = evaluate("before", demo_run, *overrides)
    import_edited("edited_detector", "1 * ", "2 * ")
    expected = evaluate("expected", demo_run, *overrides)
    assert not np.allclose(before, expected)
    np.testing.assert_allclose(evaluate("edited", tmp_path / "before"), expected)

    import_edited("edited_detector", "means: Tensor", "means: Tensor\n    added_buffer: Tensor")
    with pytest.raises(OodlabError, match="not been"):
        Guard.load(tmp_path / "before", trust_code=True)
