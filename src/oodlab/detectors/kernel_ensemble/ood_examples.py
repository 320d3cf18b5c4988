"""OOD examples add one binary Gaussian process per embedding, of the references against the examples."""

from typing import NamedTuple

import torch
from torch import Tensor

from oodlab.detectors.kernel_ensemble.gaussian_process import Embeddings, GaussianProcesses, select_rows, split_rows
from oodlab.detectors.kernel_ensemble.heads import append_ood_components

MAX_OOD_REFERENCE_COUNT = 1000  # further OOD examples only fit the weights


class Examples(NamedTuple):
    embeddings: Embeddings
    groups: Tensor  # (M,), negative, unlike those of the references


def fit_examples(
    processes: GaussianProcesses,
    ood_processes: GaussianProcesses,
    references: Embeddings,
    components: Tensor,
    examples: Examples,
) -> tuple[Tensor, Tensor]:
    """Fit `ood_processes`. Return the out-of-fold components of the references and of the examples."""
    kept = [values[:MAX_OOD_REFERENCE_COUNT] for values in examples.embeddings]
    others = [values[MAX_OOD_REFERENCE_COUNT:] for values in examples.embeddings]
    groups = torch.cat([processes.members[0].groups, examples.groups[:MAX_OOD_REFERENCE_COUNT]])
    binary_components = ood_processes.fit(_concatenate_rows(references, kept), (groups < 0).long(), groups)
    parts = [append_ood_components(processes(kept), binary_components[len(components) :])]
    parts += [append_ood_components(processes(batch), ood_processes(batch)) for batch in split_rows(others)]
    return append_ood_components(components, binary_components[: len(components)]), torch.cat(parts)


def append_stored_examples(new_examples: Embeddings, ood_processes: GaussianProcesses | None) -> Examples:
    """Return the distinct `new_examples`, followed by those that `ood_processes` holds."""
    new_groups = -1 - torch.arange(len(new_examples[0]))
    if ood_processes is None:
        return Examples(new_examples, new_groups)
    is_example = ood_processes.members[0].labels == 1
    stored_groups = ood_processes.members[0].get_groups()[is_example].unique(return_inverse=True)[1]
    stored = select_rows(ood_processes.restore_references(), is_example)
    return Examples(
        _concatenate_rows(new_examples, stored), torch.cat([new_groups, new_groups[-1] - 1 - stored_groups])
    )


def _concatenate_rows(first: Embeddings, second: Embeddings) -> Embeddings:
    return [torch.cat(pair) for pair in zip(first, second, strict=True)]
