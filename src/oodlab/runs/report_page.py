"""Assembles the content of a run's report.html."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from oodlab.data.image_set import ImageSet
from oodlab.detectors import Abnormality
from oodlab.evaluation.bootstrap import compute_bootstrap_intervals
from oodlab.evaluation.detector_evaluator import DetectorEvaluator
from oodlab.evaluation.guard_metrics import GuardSummary
from oodlab.evaluation.odin_analysis import analyze_odin
from oodlab.files import write_bytes
from oodlab.report import galleries
from oodlab.report.detector_ranking import build_detection_section, describe_constant_scores
from oodlab.report.guard_advice import recommend_actions
from oodlab.report.guard_section import build_guard_section, describe_guard
from oodlab.report.html_page import Page, Section
from oodlab.report.odin_figures import plot_odin_figures
from oodlab.report.plot_selection import (
    MAX_PLOTTED_SET_COUNT,
    select_plotted_detectors,
    select_plotted_sets,
)
from oodlab.report.plotting import ReportFigure
from oodlab.report.run_comparison import format_run_title
from oodlab.report.score_figures import plot_run_figures
from oodlab.report.tables import Table, build_misclassification_table, describe_accuracy
from oodlab.runs.config import AnalysisConfig, RunConfig
from oodlab.runs.run_directory import write_csv
from oodlab.runs.run_inputs import RunInputs
from oodlab.scoring.precision import use_full_precision
from oodlab.scoring.scorer import Scorer
from oodlab.training.datamodule import OodDataModule

GALLERY_NOTE = "After preprocessing, with the predicted class. Hover over an image for its file name or index."


def build_run_page(
    run_name: str,
    config: RunConfig,
    data: OodDataModule,
    scorer: Scorer,
    guard_name: str,
    scores: pd.DataFrame,
    results: pd.DataFrame,
    guard: GuardSummary | None,
    data_section: Section | None,
    settings_figures: Sequence[ReportFigure],
) -> Page:
    """`data_section` shows corruptions or data issues, and `settings_figures` the results of `tune` and `analysis=`."""
    suite, (id_images, *ood_sets) = data.suite, data.get_sets()
    class_count = len(scorer.shared_pass.classifier.classes)
    accuracy, *warnings = describe_accuracy(results, class_count, data.id_source)
    errors = Table("Correct against wrong predictions", build_misclassification_table(results), 1, "In percent.")
    set_names = select_plotted_sets([images.name for images in ood_sets], suite)
    detector_names = select_plotted_detectors(results, guard_name)
    curves = plot_run_figures(scores, suite, detector_names, set_names[:MAX_PLOTTED_SET_COUNT])
    plotted_sets = [images for images in ood_sets if images.name in set_names]
    image_galleries = _build_galleries(id_images, plotted_sets, scorer, scores, guard_name, guard)
    sections = [
        guard and build_guard_section(guard),
        data_section,
        build_detection_section(compute_bootstrap_intervals(scores, suite), results, suite),
        Section("Misclassification detection", tables=[errors] if class_count > 1 else []),
        Section("Curves and histograms", figures=curves),
        Section("Detector settings", figures=settings_figures),
        Section("Example images", [GALLERY_NOTE] if image_galleries else [], galleries=image_galleries),
    ]
    return Page(
        title=format_run_title(config.model_dump()),
        findings=[
            *(describe_guard(guard) if guard else []),
            f"{accuracy}.",
            *warnings,
            *describe_constant_scores(scores),
        ],
        recommendations=recommend_actions(guard) if guard else [],
        facts=_build_facts(run_name, config, data, scorer),
        sections=[section for section in sections if section],
        config=yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True),
    )


def create_evaluator(inputs: RunInputs, sets: Sequence[ImageSet]) -> DetectorEvaluator:
    """`sets` holds the ID images, followed by the OOD sets."""
    correct_only = inputs.data.suite.id_images == "correct"
    return DetectorEvaluator(inputs.classifier, sets[0], sets[1:], correct_only, **inputs.scoring_options)


def run_odin_analysis(directory: Path, config: AnalysisConfig, inputs: RunInputs) -> list[ReportFigure]:
    """Write the analysis's tables and figures to `directory`/analysis, and return the figures."""
    evaluator = create_evaluator(inputs, [images.take_first(config.images) for images in inputs.data.get_sets()])
    analysis = analyze_odin(evaluator, config.temperatures, config.epsilons)
    figures = plot_odin_figures(analysis)
    for name, table in analysis._asdict().items():
        write_csv(directory / "analysis" / f"odin_{name}.csv", table)
    for figure in figures:
        write_bytes(directory / "analysis" / f"{figure.name}.png", figure.png)
    return figures


def _build_facts(run_name: str, config: RunConfig, data: OodDataModule, scorer: Scorer) -> dict[str, str]:
    def describe_detector(name: str, settings: dict[str, Any]) -> str:
        stated = ", ".join(f"{key} {value}" for key, value in settings.items() if value not in (None, []))
        return f"{name} ({stated})" if stated else name

    classifier, source = scorer.shared_pass.classifier, config.weights or config.run
    parameter_count = sum(parameter.numel() for parameter in classifier.parameters())
    facts = {
        "Classifier": f"{parameter_count:,} parameters, {len(classifier.classes)} classes"
        + (f", from {Path(source).name}" if source else ""),
        "Detectors": "; ".join(describe_detector(name, d.settings) for name, d in scorer.detectors.items()),
        "Images": ", ".join(f"{images.name} {len(images):,}" for images in data.get_sets()),
        "Run": f"{run_name}: suite {data.suite.name}, split {config.split}, seed {config.seed}",
    }
    if unreadable := data.get_unreadable_files():
        facts["Unreadable"] = f"{len(unreadable)} files were omitted; manifest.json lists them"
    return facts


def _build_galleries(
    id_images: ImageSet,
    ood_sets: Sequence[ImageSet],
    scorer: Scorer,
    scores: pd.DataFrame,
    guard_name: str,
    guard: GuardSummary | None,
) -> list[galleries.Gallery]:
    classes = scorer.shared_pass.classifier.classes
    result = [galleries.build_misclassification_gallery(id_images, scores, classes)]
    result += [galleries.build_false_accept_gallery(images, scores, classes, guard_name, guard) for images in ood_sets]
    for detector in scorer.detectors.values():
        if isinstance(detector, Abnormality):
            examples = {}
            for images in (id_images, *ood_sets):
                evidence = scorer.shared_pass(images.read_pixels(slice(galleries.RECONSTRUCTION_IMAGE_COUNT)))
                with use_full_precision(evidence.pixels.device):
                    examples[images.name] = (evidence.pixels, detector.reconstruct(evidence))
            result.append(galleries.build_reconstruction_gallery(examples))
    return [gallery for gallery in result if gallery.thumbnails]
