"""The test that ends every job, and its output files."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from oodlab import distributed
from oodlab.data.cross_fit_splits import OUT_OF_FOLD
from oodlab.data.image_set import ImageSet
from oodlab.evaluation.callbacks import MisclassificationMetrics, OodMetrics, OodTestModule, ScoreCollector
from oodlab.evaluation.data_issues import CSV_COLUMNS
from oodlab.evaluation.guard_metrics import GuardSummary, compute_guard_summary
from oodlab.evaluation.shift_metrics import compute_shift_results
from oodlab.files import write_atomically, write_json, write_text
from oodlab.models.classifier import hash_weights
from oodlab.report.data_issues_section import build_data_issues_section
from oodlab.report.detector_ranking import describe_constant_scores
from oodlab.report.guard_section import describe_guard
from oodlab.report.html_page import Section
from oodlab.report.plot_selection import select_plotted_detectors
from oodlab.report.plotting import ReportFigure
from oodlab.report.shift_section import build_shift_tables, describe_shift, plot_shift
from oodlab.report.terminal import print_percent_table, print_results, print_summary
from oodlab.runs.config import RunConfig
from oodlab.runs.detector_fitting import FittedDetectors, find_fitted_to_validation
from oodlab.runs.guard_calibration import add_offset_column, add_test_ood_scores, calibrate_guard, calibrate_thresholds
from oodlab.runs.lineage import trace_lineage
from oodlab.runs.loggers import log_report
from oodlab.runs.neighbor_indexing import attach_neighbor_index
from oodlab.runs.out_of_fold import OutOfFold
from oodlab.runs.report_page import build_run_page, run_odin_analysis
from oodlab.runs.run_directory import GUARD, MANIFEST, REPORT, RESULTS, SCORES, write_csv
from oodlab.runs.run_inputs import RunInputs
from oodlab.runs.trainers import TrainerFactory
from oodlab.scoring.guard import Guard
from oodlab.scoring.scorer import Scorer
from oodlab.training.datamodule import OodDataModule

SHIFT_RESULTS, DATA_ISSUES = "shift.csv", "data_issues.csv"


def run_test_stage(
    config: RunConfig,
    inputs: RunInputs,
    detectors: FittedDetectors,
    trainers: TrainerFactory,
    figures: Sequence[ReportFigure] = (),
    out_of_fold: OutOfFold | None = None,
) -> pd.DataFrame:
    """`out_of_fold` is required if the splits are `CrossFitSplits`."""
    classifier, data, directory = inputs.classifier, inputs.data, trainers.output_directory
    scorer, guard_name = Scorer(classifier, detectors.by_name, **inputs.scoring_options), detectors.guard_name
    id_scores = out_of_fold.scores if out_of_fold and data.id_source == OUT_OF_FOLD else None
    scores, results = _score_test_sets(OodTestModule(scorer, id_scores), data, trainers)
    distributed.leave_process_group()
    if not distributed.is_rank_zero():
        return results

    print_results(results, len(classifier.classes), data.id_source, data.suite)
    shift, guard_summary, saved_scores = None, None, scores
    if data.suite.shifts:
        shift = _report_shift(directory, data, scorer, scores, results, guard_name, config.guard.accept or 0.95)
    if inputs.writes_guard:
        calibrate = out_of_fold.calibrate_guard if out_of_fold else calibrate_guard
        guard, notes = calibrate(config, inputs, guard_name, detectors.by_name[guard_name])
        attach_neighbor_index(guard, config, inputs, directory, out_of_fold)
        saved_scores = add_offset_column(scores, guard, inputs)
        guard.calibration = add_test_ood_scores(guard, saved_scores, data.suite.noise_set_names)
        guard.save(directory / GUARD)
        guard_summary = replace(_summarize_guard(guard, saved_scores, data), notes=[*detectors.guard_notes, *notes])
        if out_of_fold:
            guard_summary = out_of_fold.complete_summary(guard_summary, guard.calibration.threshold, bool(id_scores))
    issues = _report_data_issues(directory, out_of_fold, classifier.classes) if out_of_fold else None
    with write_atomically(directory / SCORES) as partial:
        saved_scores.to_parquet(partial, index=False)
    in_sample = {"fitted_to_validation": [] if out_of_fold else find_fitted_to_validation(detectors.by_name)}
    manifest = inputs.provenance | _build_manifest(inputs, guard_summary) | in_sample
    write_json(directory / MANIFEST, manifest | {"lineage": asdict(trace_lineage(directory, config, manifest))})
    figures = [*figures, *(run_odin_analysis(directory, config.analysis, inputs) if config.analysis else [])]
    page = build_run_page(
        directory.name, config, data, scorer, guard_name, scores, results, guard_summary, shift or issues, figures
    )
    write_text(directory / REPORT, page.render_html())
    write_csv(directory / RESULTS, results)
    log_report(trainers.loggers, page, results)
    guard_findings = describe_guard(guard_summary) if guard_summary else []
    print_summary(
        [*guard_findings, *describe_constant_scores(scores), *(issues.findings[:1] if issues else [])],
        page.recommendations,
    )
    print(f"\nThe report is {directory / REPORT}")
    return results


def _score_test_sets(
    module: OodTestModule, data: OodDataModule, trainers: TrainerFactory
) -> tuple[pd.DataFrame, pd.DataFrame]:
    collector = ScoreCollector(data.get_sets())
    metrics = [OodMetrics(collector, data.suite), MisclassificationMetrics(collector)]
    with trainers.open_test_trainer([collector, *metrics]) as trainer:
        trainer.test(module, datamodule=data, verbose=False)
    results = pd.concat([callback.results for callback in metrics], ignore_index=True)
    return collector.scores, results[[*results.columns.drop("kind"), "kind"]]


def _summarize_guard(guard: Guard, scores: pd.DataFrame, data: OodDataModule) -> GuardSummary:
    return compute_guard_summary(
        scores,
        guard.find_accepted_rows(scores),
        detector=guard.detector_name,
        target_acceptance=guard.calibration.accept,
        calibration_image_count=len(guard.calibration.scores),
        class_names=guard.classifier.classes,
        ood_sets=data.get_sets()[1:],
        noise_set_names=data.suite.noise_set_names,
    )


def _report_data_issues(directory: Path, out_of_fold: OutOfFold, classes: Sequence[str]) -> Section:
    write_csv(directory / DATA_ISSUES, out_of_fold.data_issues[CSV_COLUMNS])
    return build_data_issues_section(out_of_fold.data_issues, out_of_fold.images, classes)


def _report_shift(
    directory: Path,
    data: OodDataModule,
    scorer: Scorer,
    scores: pd.DataFrame,
    results: pd.DataFrame,
    guard_name: str,
    accept: float,
) -> Section:
    split_name = "calibration" if data.split == "test" else "validation"
    thresholds, note = calibrate_thresholds(scorer, getattr(data.splits, split_name), split_name, accept)
    shift_results = compute_shift_results(scores, data.suite.shifts, thresholds)
    names = select_plotted_detectors(results, guard_name)
    tables = build_shift_tables(shift_results, names, note)
    for table in tables:
        print_percent_table(table)
    print(f"\n{note}")
    write_csv(directory / SHIFT_RESULTS, shift_results)
    return Section(
        "Corrupted ID images", [describe_shift(shift_results, guard_name)], tables, [plot_shift(shift_results, names)]
    )


def _build_manifest(inputs: RunInputs, guard: GuardSummary | None) -> dict[str, Any]:
    def describe_images(images: ImageSet) -> dict[str, Any]:
        return {"images": len(images), "sha256": images.compute_digest()}

    network, data = inputs.classifier.network, inputs.data
    return {
        "versions": {package: version(package) for package in ("oodlab", "torch", "pytorch-lightning")},
        "weights": {"parameters": sum(p.numel() for p in network.parameters()), "sha256": hash_weights(network)},
        "classes": inputs.classifier.classes,
        "splits": {name: describe_images(images) for name, images in data.splits.get_loaded_splits().items()},
        "sets": {images.name: describe_images(images) for images in data.get_sets()},
        "unreadable": data.get_unreadable_files(),
        "held_out_class_acceptance": guard and guard.held_out_class_acceptance,
    }
