"""`oodlab tune`: choose the detectors' settings on the validation sets, then test once."""

from pathlib import Path
from typing import Any

import pandas as pd

from oodlab import distributed
from oodlab.evaluation.tuning import describe_edge_optima, rank_grid_points
from oodlab.files import write_bytes
from oodlab.report.heat_map import plot_heat_map
from oodlab.report.plotting import ReportFigure
from oodlab.runs.job import Job
from oodlab.runs.loggers import open_loggers
from oodlab.runs.run_directory import BEST, lock_output_directory, write_config, write_csv, write_model, write_yaml
from oodlab.runs.search import plan_search, search_detectors
from oodlab.runs.test_stage import run_test_stage


def run_tune(job: Job) -> pd.DataFrame:
    config, directory = job.config, job.output_directory
    with lock_output_directory(directory, config):
        inputs, fitter, grids = plan = plan_search(job)
        write_config(directory, config)
        detectors = fitter.fit_pending()

        best_settings, figures = {}, []
        for name, points in (job.searches or search_detectors(job, [plan])).items():
            best_settings[name], figure = _report_search(directory, name, points, list(grids[name]), config.metric)
            figures.append(figure)

        tuned = {name: detectors.by_name[name].with_settings(**settings) for name, settings in best_settings.items()}
        fitter.fit_candidates(list(tuned.values()))
        detectors = detectors._replace(by_name=detectors.by_name | tuned)
        nodes = {name: node | best_settings.get(name, {}) for name, node in config.detectors.items()}
        config = config.model_copy(update={"detectors": nodes})
        write_yaml(directory / BEST, {"detectors": best_settings})
        write_config(directory, config)
        write_model(directory, inputs.classifier, detectors.by_name)
        with open_loggers(inputs.loggers, directory, job.sweep_name, config.model_dump()) as loggers:
            return run_test_stage(config, inputs, detectors, inputs.trainers.with_loggers(loggers), figures)


def _report_search(
    directory: Path, name: str, points: pd.DataFrame, keys: list[str], metric: str
) -> tuple[dict[str, Any], ReportFigure]:
    """Write the grid points and their heat map. Return the best exactly measured settings, and the figure."""
    best = rank_grid_points(points[~points["estimated"]], metric).iloc[0]
    settings = {key: best[key] for key in keys}
    description = ", ".join(f"{key}={value}" for key, value in settings.items())
    print(f"Best for {name}: {description}, with a validation {metric} of {best[metric]:.2f}")
    for note in describe_edge_optima(points, settings):
        print(note)
    figure = plot_heat_map(f"tuning_{name}", points, keys, metric, best.name)
    write_csv(directory / f"tuning_{name}.csv", points)
    distributed.run_on_rank_zero(write_bytes)(directory / f"tuning_{name}.png", figure.png)
    return settings, figure
