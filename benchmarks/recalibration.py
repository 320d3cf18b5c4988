"""`oodlab calibrate` after a blur and dimming of the three domains: the tables of docs/recalibration.md."""

import contextlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

import oodlab
from benchmarks.timing import Row
from benchmarks.workloads import DATA_DIRECTORY
from oodlab.data.io.file_sets import read_image_files
from oodlab.scoring.cache import Cache
from oodlab.scoring.recalibration.recalibrate import recalibrate_guard

HEADER = (
    "Domain",
    "Images",
    "Method",
    "ID before, after",
    "OOD before, after",
    "True loss",
    "Printed loss",
    "Warned",
)
IMAGE_COUNT, EXAMPLE_COUNT, DRAWS_PER_ROUND = 80, 10, 3
BLUR_RADIUS, BRIGHTNESS = 1.5, 0.7
# Each case has: whether it is shifted, the numbers of unknown-class and other-domain images among the 80, the method
CASES = [
    *((True, 0, 0, method) for method in ("threshold only", "default", "10 examples")),
    *((False, 0, 0, method) for method in ("default", "10 examples")),
    *((True, *counts, "default") for counts in ((8, 0), (20, 0), (0, 8))),
]


def write_shifted_images(paths: list[Path], directory: Path) -> list[Path]:
    directory.mkdir(parents=True)
    for index, path in enumerate(paths):
        blurred = Image.open(path).convert("RGB").filter(ImageFilter.GaussianBlur(BLUR_RADIUS))
        ImageEnhance.Brightness(blurred).enhance(BRIGHTNESS).save(directory / f"{index:04}.png", compress_level=1)
    return sorted(directory.iterdir())


class Domain:
    """A default guard, and its test images by (split, whether shifted). Each passes through the backbone once."""

    def __init__(self, source: Path, directory: Path) -> None:
        with contextlib.redirect_stdout(None):
            run = oodlab.run(
                "train", "data=folder", f"data.path='{source}/known'", "ood.test=[]", out=directory / "run"
            )
        self.name, self.guard = source.name, oodlab.Guard.load(run)
        shared_pass = self.guard.scorer.shared_pass
        shared_pass.cache = Cache(max_bytes=2e9)
        self.paths, self.evidence = {}, {}
        for split in ("known", "unknown"):
            self.paths[split, False] = sorted(source.glob(f"test_{split}/*/*.jpg"))
            self.paths[split, True] = write_shifted_images(self.paths[split, False], directory / split)
        for key, paths in self.paths.items():
            images = read_image_files("test", paths, self.guard.classifier.preprocessing)
            self.evidence[key] = list(shared_pass.iterate_evidence(images, "Embedding"))

    def draw_paths(self, split: str, is_shifted: bool, count: int, seed: int) -> list[Path]:
        paths = self.paths[split, is_shifted]
        return [paths[index] for index in np.random.default_rng(seed).permutation(len(paths))[:count]]

    def measure_acceptance(self, guard: oodlab.Guard, split: str, is_shifted: bool, used_paths: set[Path]) -> float:
        batches = (guard.scorer.score_evidence(batch).by_detector for batch in self.evidence[split, is_shifted])
        is_accepted = np.concatenate([*map(guard.find_accepted_rows, batches)])
        return is_accepted[[path not in used_paths for path in self.paths[split, is_shifted]]].mean()


def measure_case(domain: Domain, other: Domain, case: tuple[bool, int, int, str], seed: int) -> list[float]:
    """Return held-out ID and OOD acceptance before and after, the printed loss, and whether it warned."""
    is_shifted, unknown_count, other_count, method = case
    paths = domain.draw_paths("known", is_shifted, IMAGE_COUNT - unknown_count - other_count, seed)
    paths += domain.draw_paths("unknown", is_shifted, unknown_count, seed)
    paths += other.draw_paths("known", is_shifted, other_count, seed)
    examples = domain.draw_paths("unknown", is_shifted, EXAMPLE_COUNT * (method == "10 examples"), seed)
    logging.getLogger("oodlab").handlers = [logging.StreamHandler(warnings := io.StringIO())]
    result = recalibrate_guard(domain.guard, paths, examples or None, adapt=method != "threshold only")
    rates = [
        domain.measure_acceptance(guard, split, is_shifted, {*paths, *examples})
        for split in ("known", "unknown")
        for guard in (domain.guard, result.guard)
    ]
    estimate = result.example_rates or result.estimated_rates["held-out classes"]
    return [*rates, estimate.after - estimate.before, "contaminated" in warnings.getvalue()]


def benchmark_recalibration(scratch_directory: Path, rounds: int) -> Iterator[Row]:
    """All figures are percentages, averaged over draws of the images."""
    sources = sorted(path.parent for path in DATA_DIRECTORY.glob("domains/*/known"))
    domains = [Domain(source, scratch_directory / source.name) for source in sources]
    for case in CASES:
        is_shifted, unknown_count, other_count, method = case
        images = "shifted" if is_shifted else "unchanged"
        images += f", {unknown_count} unknown" * bool(unknown_count) + f", {other_count} unrelated" * bool(other_count)
        for index, domain in enumerate(domains):
            draws = [measure_case(domain, domains[index - 1], case, seed) for seed in range(DRAWS_PER_ROUND * rounds)]
            id_before, id_after, ood_before, ood_after, printed_loss, warned = 100 * np.mean(draws, 0)
            rates = f"{id_before:.1f}, {id_after:.1f}", f"{ood_before:.0f}, {ood_after:.0f}"
            losses = f"{ood_after - ood_before:+.0f}", f"{printed_loss:+.0f}"
            yield domain.name, images, method, *rates, *losses, f"{warned:.0f}"
