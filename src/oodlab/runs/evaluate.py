"""`oodlab evaluate`: fit the detectors to a trained classifier, and test."""

import pandas as pd

from oodlab.data.cross_fit_splits import CrossFitSplits
from oodlab.runs.cross_fitting import run_cross_fitted
from oodlab.runs.detector_fitting import plan_detector_fitting
from oodlab.runs.job import Job
from oodlab.runs.loggers import open_loggers
from oodlab.runs.run_directory import lock_output_directory, write_config, write_model
from oodlab.runs.run_inputs import instantiate_detectors, load_run_inputs
from oodlab.runs.selection_record import write_selection_record
from oodlab.runs.test_stage import run_test_stage


def run_evaluate(job: Job) -> pd.DataFrame:
    config, directory, requested = job.config, job.output_directory, instantiate_detectors(job)
    with lock_output_directory(directory, config):
        inputs = load_run_inputs(job)
        if isinstance(inputs.data.splits, CrossFitSplits):
            return run_cross_fitted(job, inputs, requested)
        inputs, fitter = plan_detector_fitting(config, inputs, requested)
        write_config(directory, config)
        detectors = fitter.fit_pending()
        if job.sweep_name and config.split == "val":  # every grid point would store the same weights
            write_selection_record(directory, inputs.classifier.training_record)
        else:
            write_model(directory, inputs.classifier, detectors.by_name)
        with open_loggers(inputs.loggers, directory, job.sweep_name, config.model_dump()) as loggers:
            return run_test_stage(config, inputs, detectors, inputs.trainers.with_loggers(loggers))
