"""From Hydra's composed config to a validated `Job`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from oodlab.cli.config_inheritance import inherit_config, require_compatible_config
from oodlab.cli.config_validation import validate_config
from oodlab.data.ood_sets import OOD_SET_BUILDERS
from oodlab.errors import OodlabError, summarize_error
from oodlab.imports import require_trust
from oodlab.runs.cross_fit_config import resolve_cross_fitting
from oodlab.runs.ineffective_keys import check_resumed_settings
from oodlab.runs.instantiator import Instantiator, find_targets
from oodlab.runs.job import Job
from oodlab.runs.manifest import format_job_command
from oodlab.runs.recipe_settings import record_resumption
from oodlab.runs.run_directory import is_finished, read_config
from oodlab.runs.selection_record import is_validation_job
from oodlab.runs.unused_settings import remove_unused_settings


def resolve_job(
    command: str, composed: DictConfig, hydra_config: DictConfig, directory: Path, sweep_name: str | None = None
) -> Job:
    """Fill in an earlier run's settings, resolve interpolations, make paths absolute, and validate."""
    overrides = OverridesParser.create().parse_overrides(list(hydra_config.overrides.task))
    keys = [override.key_or_group for override in overrides]
    try:
        unresolved: Any = OmegaConf.to_container(composed)
        resume = _resolve_path(composed.get("resume"))
        stored = read_config(Path(source)) if (source := resume or _resolve_path(composed.run)) else None
        values: Any = inherit_config(unresolved, stored, bool(resume), keys) if stored else unresolved
        values = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
        own_targets = frozenset(find_targets(unresolved, ("_target_", "target")))
    except OmegaConfBaseException as error:
        raise OodlabError(f"The config is incomplete: {summarize_error(error)}") from error

    values.pop("resume", None)
    instantiator = Instantiator(own_targets, values.pop("trust_code") is True)
    _normalize_values(values)
    validation_job = Path(source) if source and not resume and is_validation_job(Path(source)) else None
    if stored and validation_job and not values["weights"]:
        values |= {"run": stored.run, "weights": stored.weights}
    if values["data"]["trained_elsewhere"] is None:
        keeps_head = bool(values["weights"]) and values["model"]["trainable"] == "all"
        values["data"]["trained_elsewhere"] = command != "train" or keeps_head
    origin = {"weights": values["weights"], "max_epochs": values["trainer"].get("max_epochs")}
    values["origin"] = stored.origin if stored and values["run"] else origin
    references = re.findall(
        r"\$\{(?:oc\.select:)?\s*([\w.]+)\s*[},]", f"{unresolved}{OmegaConf.to_container(hydra_config)}"
    )
    config = validate_config(values, references)
    config = resolve_cross_fitting(config, command, keys, is_inherited=bool(stored))
    if stored:
        require_compatible_config(config, stored, bool(resume))
    config = remove_unused_settings(config, command, keys, stored)
    config = record_resumption(config, stored if resume else None)
    if resume:
        check_resumed_settings(config, Path(resume))
    if stored and not config.run and config.model.target:  # with run=, loading the saved model checks it
        for target in (config.model.target, *find_targets(config.model.options)):
            require_trust(target, instantiator.trust_code or target in own_targets)

    resume_directory = Path(resume).resolve() if resume else None
    if resume_directory and not is_finished(resume_directory):
        directory = resume_directory
    command_line = format_job_command(command, hydra_config.overrides.task)
    return Job(
        command,
        config,
        directory,
        instantiator,
        resume_directory,
        frozenset(keys),
        sweep_name,
        validation_job,
        command_line,
    )


def _normalize_values(values: dict[str, Any]) -> None:
    """Make paths absolute, so that config.yaml is valid in any working directory, and wrap single values in lists."""
    values.setdefault("detectors", {})
    model, suite = values["model"], values["ood"]
    for section, key in ((values, "weights"), (values, "run"), (values, "data_dir"), (values["data"], "path")):
        section[key] = _resolve_path(section[key])
    if model["architecture"] == "transformers" and Path(str(model["name"])).expanduser().is_dir():
        model["name"] = _resolve_path(model["name"])
    if model["classes"] is not None and not isinstance(model["classes"], list):
        model["classes"] = _read_class_names(model["classes"])
    for name in (*_wrap_in_list(model["classes"]), *_wrap_in_list(values["data"]["unknown_classes"])):
        if isinstance(name, float | bool):  # YAML has already discarded the spelling, as in 1.10
            raise OodlabError(f"A class name in a config file was parsed as {name!r}. Put it in quotes.")
    for key in ("test", "validation"):
        suite[key] = [_resolve_set_entry(entry) for entry in _wrap_in_list(suite.get(key))]
    for key in ("near", "far"):
        suite[key] = _wrap_in_list(suite.get(key))
    for section in (values["abnormality"], model["recipe"]):
        if isinstance(outliers := section.get("outliers"), str | int):
            section["outliers"] = _resolve_set_entry(outliers)


def _wrap_in_list(value: Any) -> Sequence[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _read_class_names(path: object) -> list[str]:
    try:
        text = Path(str(path)).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise OodlabError(f"model.classes must be a list, or a UTF-8 file with one name per line: {error}") from error
    return [line.strip() for line in text.splitlines() if line.strip()]


def _resolve_path(value: object) -> str | None:
    return None if value is None else str(Path(str(value)).expanduser().absolute())


def _resolve_set_entry(entry: object) -> str:
    """A built-in name takes precedence over a directory of that name, which can be written ./name."""
    path = _resolve_path(entry)
    return path if path and str(entry) not in OOD_SET_BUILDERS and Path(path).exists() else str(entry)
