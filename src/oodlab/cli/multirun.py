"""A multirun from start to summary. Repeating it, or any one of its jobs, continues where it stopped."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from oodlab.cli.error_handling import USER_ERRORS, exit_on_user_error, format_command, format_path_override
from oodlab.cli.optimizing_sweeper import check_search, configure_optuna, is_optimizing
from oodlab.cli.override_quoting import quote_override
from oodlab.errors import OodlabError, summarize_error

if TYPE_CHECKING:
    from oodlab.runs.sweep import Choice

# What `run=` does not inherit, so that the command that tests a choice repeats it.
SCORING_SECTIONS = ("precision", "batch_size", "trainer", "cache", "logger", "callbacks", "analysis")


class Sweep(NamedTuple):
    directory: Path
    command: str
    user_config_paths: list[str]
    optimized_keys: list[str]


class SweepCallback(Callback):
    """Reserves a multirun's directory. Hydra skips `on_multirun_end` if a job is killed, hence `summarize_on_exit`."""

    started_sweeps: ClassVar[list[Sweep]] = []

    def on_multirun_start(self, config: DictConfig, config_name: str = "", **_: Any) -> None:
        from oodlab.cli.sweep_job import find_swept_keys
        from oodlab.runs.sweep_records import begin_sweep

        sources = config.hydra.runtime.config_sources
        user_paths = [f"{source.schema}://{source.path}" for source in sources if "command-line" in source.provider]
        overrides: Any = OmegaConf.to_container(config.hydra.overrides.task)
        optimized_keys = find_swept_keys(overrides, config.hydra) if is_optimizing(config.hydra) else []
        sweep = Sweep(Path(config.hydra.sweep.dir).absolute(), config_name, user_paths, optimized_keys)
        with exit_on_user_error():  # Hydra turns a callback's exception into a warning
            if is_optimizing(config.hydra):
                check_search(config, optimized_keys)
                configure_optuna(config)
            begin_sweep(sweep.directory, sweep.command, overrides, quote_override)
        self.started_sweeps.append(sweep)

    @classmethod
    @contextmanager
    def summarize_on_exit(cls) -> Iterator[None]:
        """Summarize the sweep that starts within the block, if there is one."""
        cls.started_sweeps.clear()
        launcher_error = None
        try:
            yield
        except KeyboardInterrupt as interrupt:
            if cls.started_sweeps:
                interrupt.add_note(_describe_continuation(cls.started_sweeps.pop()))
            raise
        except Exception as error:  # jobs record their own errors, so this is from the overrides or the launcher
            if not cls.started_sweeps:
                raise
            launcher_error = (
                str(error) if isinstance(error, USER_ERRORS) else f"The launcher stopped: {summarize_error(error)}"
            )
        if cls.started_sweeps:
            _end_sweep(cls.started_sweeps.pop(), launcher_error)


def _end_sweep(sweep: Sweep, launcher_error: str | None) -> None:
    from oodlab.runs.sweep import summarize_sweep
    from oodlab.runs.sweep_records import discard_sweep, finish_sweep, read_jobs

    if not (jobs := read_jobs(sweep.directory)):
        discard_sweep(sweep.directory)
        raise OodlabError(launcher_error or f"No job left a record in {sweep.directory}.")
    if choices := summarize_sweep(sweep.directory, jobs, sweep.optimized_keys):
        print(f"Test that choice with:\n  {format_command(_build_test_command(sweep, choices))}")
    errors = [launcher_error] if launcher_error else []
    failure_count = sum(job.error is not None for job in jobs)
    if failure_count and not (sweep.optimized_keys and choices):  # a search space may include invalid settings
        errors.append(f"{failure_count} of the sweep's jobs failed.")
    if errors:
        raise OodlabError("\n".join([*errors, _describe_continuation(sweep)]))
    finish_sweep(sweep.directory)


def _build_test_command(sweep: Sweep, choices: list[Choice]) -> list[str]:
    """It names the winning runs, not their settings, so that the test inherits the record of what selected them."""
    from oodlab.runs.instantiator import Instantiator, find_targets
    from oodlab.runs.sweep import format_overrides

    script = Path(sys.argv[0])
    command = ["python", str(script.with_name("evaluate.py"))] if script.suffix == ".py" else ["oodlab", "evaluate"]
    if sweep.user_config_paths:
        command.append(f"hydra.searchpath={json.dumps(sweep.user_config_paths, ensure_ascii=False)}")
    runs = [run for choice in choices for run in choice.runs]
    command.append(format_path_override("run", runs[0].directory if len(runs) == 1 else sweep.directory))
    if sweep.command == "evaluate":
        overrides = choices[0].job.overrides.items()
        command += format_overrides({k: v for k, v in overrides if k.lstrip("+~").split(".")[0] in SCORING_SECTIONS})
    imported = {"detectors": True, "model": {"target", "options"}, "data": {"target", "options"}}
    targets = find_targets([run.config.model_dump(include=imported) for run in runs], ("_target_", "target"))  # type: ignore[arg-type]
    return command if all(map(Instantiator().is_trusted, targets)) else [*command, "trust_code=true"]


def _describe_continuation(sweep: Sweep) -> str:
    override = format_command([format_path_override("hydra.sweep.dir", sweep.directory)])
    return f"To run the remaining jobs, repeat the command with {override}"
