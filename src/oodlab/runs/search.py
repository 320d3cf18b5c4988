"""The search of `oodlab tune`: each grid point's validation metrics, averaged over the seeds of one recipe."""

import inspect
import logging
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple

import pandas as pd

from oodlab.detectors import Detector
from oodlab.errors import OodlabError, require_choice
from oodlab.evaluation.tuning import Grid, build_candidates, search_grid
from oodlab.runs.config import TuneConfig
from oodlab.runs.detector_fitting import DetectorFitter, find_fitted_to_validation, plan_detector_fitting
from oodlab.runs.job import Job
from oodlab.runs.report_page import create_evaluator
from oodlab.runs.run_inputs import RunInputs, instantiate_detectors, load_run_inputs

log = logging.getLogger(__name__)


class SearchPlan(NamedTuple):
    inputs: RunInputs
    fitter: DetectorFitter
    grids: dict[str, Grid]


def run_search(job: Job) -> dict[str, pd.DataFrame]:
    """Search over `job.replicates`. It writes nothing: each seed's `tune` job then receives the result."""
    plans = [plan_search(replicate) for replicate in job.replicates]
    digests = [[images.compute_digest() for images in plan.inputs.data.get_sets("val")] for plan in plans]
    if any(each != digests[0] for each in digests):
        raise OodlabError(
            "Cannot make one choice for these runs: their validation images differ, so one run's test images could "
            "select another's settings. In runs of version 0.2.0 the split follows the seed. Train them again, or "
            f"tune each separately: tune -m run={','.join(str(each.config.run) for each in job.replicates)}"
        )
    return search_detectors(job, plans)


def plan_search(job: Job) -> SearchPlan:
    """Load and check the inputs. No network pass runs yet."""
    requested, overrides = instantiate_detectors(job), (job.config.tune or TuneConfig()).grid
    grids = _build_grids(requested, overrides, job.overridden_keys)
    candidates = {name: build_candidates(requested[name], grid)[1] for name, grid in grids.items()}
    inputs = load_run_inputs(job, load_validation_ood=True)
    all_candidates = [candidate for each in candidates.values() for candidate in each]
    inputs, fitter = plan_detector_fitting(job.config, inputs, requested, candidates=all_candidates)
    for name, each in candidates.items():
        if any(find_fitted_to_validation({name: candidate}) for candidate in each):
            reason = f"{name} is fitted to the validation sets, so its scores on them cannot select its settings"
            if name in overrides or len(grids) == 1:
                raise OodlabError(f"Cannot tune {name}: {reason}.")
            log.info(f"Omitted from the search: {reason}.")
            del grids[name]
    return SearchPlan(inputs, fitter, grids)


def search_detectors(job: Job, plans: Sequence[SearchPlan]) -> dict[str, pd.DataFrame]:
    """Return each detector's grid points, with their metrics averaged over `plans`, which has one entry per seed."""
    evaluators = [create_evaluator(plan.inputs, plan.inputs.data.get_sets("val")) for plan in plans]

    def compute_metrics(candidates: Sequence[Detector]) -> pd.DataFrame:
        tables = [
            evaluator.compute_mean_metrics(plan.fitter.fit_candidates(deepcopy(candidates)))
            for plan, evaluator in zip(plans, evaluators, strict=True)
        ]
        return pd.concat(tables).groupby(level=0).mean(skipna=False)

    searches, exhaustive = {}, (job.config.tune or TuneConfig()).exhaustive
    scope = ", ".join(images.name for images in evaluators[0].ood_sets)
    scope += f", by the mean over {len(plans)} seeds" * (len(plans) > 1)
    for name, grid in plans[0].grids.items():
        log.info(f"Searching {name} on {scope}")
        detector = plans[0].fitter.detectors[name]
        searches[name] = search_grid(detector, grid, compute_metrics, job.config.metric, exhaustive)
    return searches


def _build_grids(
    detectors: Mapping[str, Detector], overrides: Mapping[str, Grid], overridden_keys: Collection[str]
) -> dict[str, Grid]:
    """A setting that the command line overrides keeps its value, unless it has no default and so had to be given."""
    fixed_keys = {
        f"detectors.{name}.{key}"
        for name, detector in detectors.items()
        for key, parameter in inspect.signature(type(detector)).parameters.items()
        if parameter.default is not parameter.empty
    } & set(overridden_keys)
    for name, grid in overrides.items():
        require_choice("detector under tune.grid", name, detectors)
        for key in grid:
            if f"detectors.{name}.{key}" in fixed_keys:
                raise OodlabError(f"detectors.{name}.{key} has no effect: tune.grid.{name}.{key} replaces it.")
    grids = {
        name: {
            key: values
            for key, values in {**detector.grid, **overrides.get(name, {})}.items()
            if f"detectors.{name}.{key}" not in fixed_keys
        }
        for name, detector in detectors.items()
    }
    if not any(grids.values()):
        raise OodlabError(f"There is nothing to tune: {', '.join(detectors)} has no settings left to search.")
    return {name: grid for name, grid in grids.items() if grid}
