import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from builders import CIFAR_PREPROCESSING, build_classifier, create_pixels
from filelock import FileLock, Timeout

from oodlab.detectors import GradientStep
from oodlab.models.classifier import Classifier
from oodlab.scoring.cache import Cache
from oodlab.scoring.shared_pass import SharedPass

STEP = GradientStep(10.0, 0.01)


def assert_matches_uncached(cache, model, pixels, step=STEP, **settings):
    cached, uncached = (
        SharedPass(model, cache=optional_cache, **settings)(pixels, [step]) for optional_cache in (cache, None)
    )
    torch.testing.assert_close(vars(cached), vars(uncached), atol=0, rtol=0)


def test_parallel_jobs_compute_logits_and_signs_once(tmp_path, network_passes):
    jobs = [
        (SharedPass(build_classifier("mlp"), cache=Cache(tmp_path, 1e9)), GradientStep(10.0, epsilon))
        for epsilon in (0.01, 0.02, 0.03)
    ]
    for shared_pass, _ in jobs:
        assert shared_pass._network  # tracing is not thread-safe
    with ThreadPoolExecutor(3) as threads:
        first = list(threads.map(lambda job: job[0](create_pixels(), [job[1]]), jobs))
    assert sorted(network_passes) == [[], [], [], [10.0]]
    second = jobs[0][0](create_pixels(), [step for _, step in jobs])
    assert len(network_passes) == 4
    assert all(
        second.stepped[step].equal(evidence.stepped[step]) for (_, step), evidence in zip(jobs, first, strict=True)
    )


def fill_cache(directory, max_bytes, barrier):
    model, cache = build_classifier("mlp"), Cache(directory, max_bytes)
    barrier.wait(300)
    for seed in range(15):
        assert_matches_uncached(cache, model, create_pixels(seed=seed))
    return bool(cache)


def test_concurrent_processes_share_cache_during_eviction(tmp_path):
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as processes:
        for max_bytes in (1e9, 50_000):
            directory, barrier = tmp_path / str(max_bytes), manager.Barrier(2)
            assert all(
                job.result() for job in [processes.submit(fill_cache, directory, max_bytes, barrier) for _ in range(2)]
            )
    assert len(list((tmp_path / str(1e9)).glob("*.pass"))) == 15 * 3


def test_cache_key_covers_inputs_settings_and_weights(tmp_path):
    cache, model, pixels = Cache(tmp_path, 1e9), build_classifier("mlp"), create_pixels()
    assert_matches_uncached(cache, model, pixels)
    assert_matches_uncached(cache, model, pixels.flip(0))
    assert_matches_uncached(
        cache, model, pixels.index_put((torch.tensor(5),) + (torch.tensor(0),) * 3, torch.tensor(0.0))
    )
    assert_matches_uncached(cache, model, pixels, GradientStep(1.0, 0.01))
    assert_matches_uncached(cache, model, pixels, GradientStep(10.0, 0.02))
    assert_matches_uncached(cache, model, pixels, precision="bfloat16")
    assert_matches_uncached(cache, model, pixels, layers=["hidden.0"])
    for change in ({"mean": (0.49, 0.48, 0.45)}, {"std": (0.25, 0.24, 0.26)}):
        other = Classifier(model.network, replace(CIFAR_PREPROCESSING, **change), model.classes, model.architecture)
        assert_matches_uncached(cache, other, pixels)
    model.network.fc.bias.data += 1e-3
    assert_matches_uncached(cache, model, pixels)
    model.network.hidden[0][1] = torch.nn.ReLU()
    assert_matches_uncached(cache, model, pixels)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:50],
        lambda content: content[:-1],
        lambda content: content[:-16] + bytes(16),
    ],
)
def test_corrupt_entry_is_recomputed_and_replaced(tmp_path, network_passes, corrupt):
    cache, model = Cache(tmp_path, 1e9), build_classifier("mlp")
    assert_matches_uncached(cache, model, create_pixels())
    for entry in tmp_path.glob("*.pass"):
        entry.write_bytes(corrupt(entry.read_bytes()))
    assert_matches_uncached(cache, model, create_pixels())
    network_passes.clear()
    SharedPass(model, cache=cache)(create_pixels(), [STEP])
    assert not network_passes


def test_cache_is_disabled_on_full_disk(tmp_path, capsys):
    cache, model, limits = Cache(tmp_path, 1e9), build_classifier("mlp"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))  # the logits fit, the signs do not
    try:
        assert_matches_uncached(cache, model, create_pixels())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert capsys.readouterr().err.count("without the cache") == 1
    assert len(list(tmp_path.glob("*.pass"))) == 1 and not list(tmp_path.glob(".*"))


def test_cache_is_disabled_on_write_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert_matches_uncached(Cache(tmp_path / "file", 1e9), build_classifier("mlp"), create_pixels())
    assert "without the cache" in capsys.readouterr().err


def test_eviction_keeps_held_lock(tmp_path):
    cache = Cache(tmp_path, 100)
    with cache.lock_entry("key"):
        (lock_path,) = (tmp_path / "locks").iterdir()
        cache.put("key", {"x": torch.zeros(1000)})
        assert cache and cache.get("key") is None
        with pytest.raises(Timeout):
            FileLock(lock_path).acquire(timeout=0)


def test_cache_size_stays_within_max_bytes(tmp_path):
    cache = Cache(tmp_path, 50_000)
    for index in range(40):
        cache.put(str(index), {"x": torch.zeros(1000)})
        assert sum(path.stat().st_size for path in tmp_path.glob("*.pass")) <= 50_000
    assert cache.get("0") is None and cache.get("39")
