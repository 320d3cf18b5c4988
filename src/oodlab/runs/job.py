"""The request that a command receives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn

from oodlab.data.io.arrays import ImageArrays
from oodlab.runs.config import RunConfig
from oodlab.runs.instantiator import Instantiator


@dataclass(frozen=True)
class PythonInputs:
    """Objects that `oodlab.evaluate` passes in place of `model.target`, `data.path` and OOD paths."""

    network: nn.Module | None = None
    arrays: ImageArrays | None = None
    ood_arrays: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """One command with its validated config. It holds no built objects, so it can be sent to DDP workers.

    Attributes:
        command: "train", "evaluate" or "tune", or "search", which precedes the `tune` jobs of several seeds.
        instantiator: Builds the config's `_target_` nodes, subject to `trust_code`.
        resume: The run directory whose checkpoints training continues from.
        overridden_keys: The keys that the command line sets.
        command_line: The command that repeats this job, for its manifest.
        sweep_name: The name of the multirun's directory, if the job belongs to one.
        validation_job: The directory that `run=` named, if it holds no model. `config` then names that job's model.
        replicates: For "search", the `tune` job of each seed.
        searches: For "tune", each detector's grid points, if a search over several seeds has measured them.
        shared_stages: For "train", the directories of the sweep's jobs that have done part of its work.
    """

    command: str
    config: RunConfig
    output_directory: Path
    instantiator: Instantiator
    resume: Path | None = None
    overridden_keys: frozenset[str] = frozenset()
    sweep_name: str | None = None
    validation_job: Path | None = None
    command_line: str = ""
    python_inputs: PythonInputs = field(default_factory=PythonInputs)
    replicates: Sequence[Job] = ()
    searches: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    shared_stages: Mapping[str, Path] = field(default_factory=dict)
