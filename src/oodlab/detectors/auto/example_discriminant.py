"""The score component that `oodlab calibrate --ood` adds to a stored `Auto`."""

import torch
from torch import Tensor

from oodlab.detectors.auto.score_components import LinearDiscriminant
from oodlab.detectors.fitted import FittedState

FOLD_COUNT = 10


class ExampleDiscriminant(FittedState):
    """A `LinearDiscriminant` of new ID images against OOD examples, standardized on the former. Maps (N, D) to (N,).

    A guard does not hold the covariance of its training images, so the new ID images take their place.
    """

    examples: Tensor
    id_mean: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.discriminant = LinearDiscriminant()

    def fit(self, id_vectors: Tensor, new_examples: Tensor) -> tuple[Tensor, Tensor]:
        """Add `new_examples` to the stored ones, refit, and return the out-of-fold values of both arguments."""
        self.examples = torch.cat([new_examples, self.examples])
        vectors = torch.cat([id_vectors, self.examples])
        is_id, folds = torch.arange(len(vectors)) < len(id_vectors), torch.arange(len(vectors)) % FOLD_COUNT
        values, self.scale = torch.empty(len(vectors), dtype=torch.float64), torch.tensor(1.0)
        for fold in folds.unique():
            examples = vectors[~is_id & (folds != fold)] if len(self.examples) > 1 else self.examples
            self._fit_direction(vectors[is_id & (folds != fold)], examples)
            values[folds == fold] = self(vectors[folds == fold])
        self._fit_direction(id_vectors, self.examples)
        self.scale = (1 / values[is_id].std()).nan_to_num(posinf=0)
        return self.scale * values[is_id], self.scale * values[~is_id][: len(new_examples)]

    def forward(self, vectors: Tensor) -> Tensor:
        return self.scale * self.discriminant(vectors - self.id_mean)

    def _fit_direction(self, id_vectors: Tensor, examples: Tensor) -> None:
        self.id_mean = id_vectors.mean(0)
        self.discriminant.fit(id_vectors, examples.mean(0, keepdim=True))
