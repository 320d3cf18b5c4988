"""The Hydra commands, called from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
import pandas as pd
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from torch import nn

from oodlab.cli.config_resolution import resolve_job
from oodlab.cli.config_validation import describe_composition_error
from oodlab.cli.job_runner import run_job
from oodlab.cli.main import HYDRA_COMMANDS
from oodlab.cli.override_quoting import prepare_overrides
from oodlab.cli.run_set_jobs import find_run_set, run_on_run_set
from oodlab.data.io.python_inputs import collect_images, collect_labeled_images
from oodlab.data.preprocessing import Preprocessing
from oodlab.errors import OodlabError, require_choice
from oodlab.models.hugging_face.loading import is_transformers_model, read_model_object, require_rebuildable
from oodlab.models.unwrapping import copy_module, unwrap_network
from oodlab.runs.instantiator import escape_interpolations
from oodlab.runs.job import PythonInputs

type PathLike = str | os.PathLike[str]


def run(command: str, *overrides: str, out: PathLike | None = None) -> Path:
    """Run `oodlab COMMAND OVERRIDES…`, and return the run directory: `out`, or a new one under outputs/."""
    require_choice("command", command, HYDRA_COMMANDS)
    config, hydra_config, directory = _compose_config(command, overrides, out)
    if source := find_run_set(config):
        run_on_run_set(command, config, hydra_config, source, directory)
        return directory
    job = resolve_job(command, config, hydra_config, directory)
    run_job(job)
    return job.output_directory


def evaluate(
    model: nn.Module,
    data: Any,
    ood: Mapping[str, Any] | Sequence[PathLike] | None = None,
    *,
    size: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    classes: Sequence[str] | None = None,
    processor: Any = None,
    out: PathLike | None = None,
    overrides: Sequence[str] = (),
) -> pd.DataFrame:
    """Test a trained module, and write a run directory with its report and guard.

    Args:
        model: Maps normalized images (N × C × H × W) to logits (N × classes). It is copied, not modified.
        data: A path as for `data.path=`, a pair (images, labels), or a torch data set or loader. Not normalized.
        ood: Built-in names and paths, or a mapping from names to images. The default is noise.
        size, mean, std: The model's input size, and its normalization for pixels in [0, 1].
        classes: The class names, in the order of the logits.
        processor: A transformers model's image processor, by default that of its name or directory. It and the
            model's labels provide any of `size`, `mean`, `std` and `classes` that is omitted.
        out: The run directory. The default is a new one under outputs/.
        overrides: Further Hydra overrides.

    Returns:
        The rows of results.csv, with the run directory in `.attrs["folder"]`.
    """
    model = unwrap_network(copy_module(model)).cpu().float()
    model_name, model_values = _describe_model(model, processor, size=size, mean=mean, std=std, classes=classes)
    defaults = ["data=folder", f"model={model_name}", "data.all_held_out=true"]
    config, hydra_config, directory = _compose_config("evaluate", [*defaults, *overrides], out)
    values: dict[str, Any] = {
        "model": model_values,
        "data": {"path": os.fspath(data) if isinstance(data, str | os.PathLike) else None},
    }
    if ood is not None:
        entries = [ood] if isinstance(ood, str | os.PathLike) else ood
        values["ood"] = {"test": [] if isinstance(entries, Mapping) else list(map(str, entries))}
    config.merge_with(escape_interpolations(values))

    job = resolve_job("evaluate", config, hydra_config, directory)
    preprocessing = Preprocessing.from_values(**job.config.model.get_preprocessing_arguments())
    arrays = None if job.config.data.path else collect_labeled_images(data, model_values["classes"], preprocessing)
    named_sets = ood.items() if isinstance(ood, Mapping) else ()
    ood_arrays = {str(name): collect_images(images, preprocessing) for name, images in named_sets}
    results = run_job(replace(job, python_inputs=PythonInputs(model, arrays, ood_arrays)))
    results.attrs["folder"] = job.output_directory
    return results


def _describe_model(model: Any, processor: Any, **arguments: Any) -> tuple[str, dict[str, Any]]:
    """Return the choice of `model=` and its values. `arguments` are `evaluate`'s size, mean, std and classes."""
    values = {key: value for key, value in arguments.items() if value is not None}
    is_library_model = is_transformers_model(model) and (processor is not None or values.keys() != arguments.keys())
    if is_library_model:
        inputs, labels = read_model_object(model, processor)
        values = inputs | ({"classes": labels} if labels else {}) | values
    elif processor is not None:
        raise OodlabError(f"processor= requires a transformers model, not {type(model).__name__}.")
    if missing_keys := [key for key in arguments if key not in values]:
        raise OodlabError(f"oodlab.evaluate requires {', '.join(missing_keys)} for {type(model).__name__}.")
    channel_count = next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), 1)
    preprocessing = Preprocessing.from_values(values["size"], values["mean"], values["std"], channels=channel_count)
    values |= {key: list(getattr(preprocessing, key)) for key in ("size", "mean", "std")}
    values["classes"] = list(map(str, values["classes"]))
    if not is_library_model:
        return "custom", values | {"target": f"{type(model).__module__}:{type(model).__qualname__}"}
    require_rebuildable(model, preprocessing.shape)
    return "transformers", values | {"name": model.name_or_path or type(model).__name__}


def _compose_config(
    command: str, overrides: Sequence[str], out: PathLike | None
) -> tuple[DictConfig, DictConfig, Path]:
    """Return the task's config, Hydra's own config, and the output directory."""
    caller_hydra = GlobalHydra.instance().hydra  # the caller may be a Hydra application too
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("oodlab.conf"):
            config = hydra.compose(command, prepare_overrides(overrides), return_hydra_config=True)
    except HydraException as error:
        raise OodlabError(describe_composition_error(error)) from error
    finally:
        GlobalHydra.instance().hydra = caller_hydra
    task_config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return task_config, config.hydra, Path(out or config.hydra.run.dir).absolute()
