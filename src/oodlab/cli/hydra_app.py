"""The Hydra application behind `train`, `evaluate` and `tune`. It imports torch only once a job starts."""

import sys
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from oodlab.cli.error_handling import exit_on_user_error, format_command, format_path_override
from oodlab.cli.multirun import SweepCallback
from oodlab.cli.override_quoting import prepare_overrides
from oodlab.cli.process_settings import flush_denormals, keep_freed_memory, limit_spin_waiting
from oodlab.errors import OodlabError


def run_hydra_command(command: str) -> None:
    limit_spin_waiting()
    sys.argv[1:] = prepare_overrides(sys.argv[1:])
    # Without HYDRA_FULL_ERROR, Hydra would print its own traceback for every error, and exit.
    with exit_on_user_error(), SweepCallback.summarize_on_exit(), env_override({"HYDRA_FULL_ERROR": "1"}):
        try:
            # Hydra instantiates only the `hydra` section, which is the user's own and never comes from a stored run.
            hydra.main("pkg://oodlab.conf", command, execution_whitelist=UNSAFE_DISABLE_EXECUTION_CHECKS)(_run_task)()
        except (HydraException, OmegaConfBaseException) as error:
            from oodlab.cli.config_validation import describe_composition_error

            raise OodlabError(describe_composition_error(error)) from error


def _run_task(config: DictConfig) -> float | None:
    from oodlab.cli.config_resolution import resolve_job
    from oodlab.cli.job_runner import run_job
    from oodlab.cli.run_set_jobs import find_run_set, run_on_run_set
    from oodlab.cli.sweep_job import run_sweep_job
    from oodlab.runs.instantiator import Instantiator
    from oodlab.runs.run_directory import is_resumable

    hydra_config = HydraConfig.get()
    command, directory = str(hydra_config.job.config_name), Path(hydra_config.runtime.output_dir)
    keep_freed_memory()
    if hydra_config.mode == RunMode.MULTIRUN:
        with flush_denormals():
            return run_sweep_job(command, config, hydra_config, directory)
    try:
        with exit_on_user_error(), flush_denormals():  # here too, or Hydra would add a line of its own
            if source := find_run_set(config):
                try:
                    run_on_run_set(command, config, hydra_config, source, directory)  # type: ignore[arg-type]
                except KeyboardInterrupt as interrupt:
                    override = format_command([format_path_override("hydra.run.dir", directory)])
                    interrupt.add_note(f"To keep the finished runs, repeat the command with {override}")
                    raise
                return None
            job = resolve_job(command, config, hydra_config, directory)  # type: ignore[arg-type]
            try:
                run_job(job)
            except (KeyboardInterrupt, OSError) as error:
                if is_resumable(job.output_directory):
                    resume = format_path_override("resume", job.output_directory)
                    needs_trust = not all(map(Instantiator().is_trusted, job.instantiator.trusted_targets))
                    arguments = [
                        "oodlab",
                        "train",
                        resume,
                        *["trust_code=true"] * (needs_trust or job.instantiator.trust_code),
                    ]
                    error.add_note(f"Continue with: {format_command(arguments)}")
                raise
    finally:
        with suppress(OSError):
            directory.rmdir()  # Hydra created it; it remains only if something was written
    return None
