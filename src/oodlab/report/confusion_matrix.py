"""The confusion matrix figure. With many classes, it shows those with the most misclassifications."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from oodlab.report.plotting import ReportFigure, create_subplots

MAX_CLASS_COUNT, MAX_LABEL_LENGTH = 20, 24
OTHER_CLASSES = "(other classes)"


def build_confusion_table(confusion: pd.Series, class_names: Sequence[str]) -> pd.DataFrame:
    """Return a dense matrix of at most `MAX_CLASS_COUNT` rows, from counts indexed by (label, prediction).

    Beyond that count, the classes of the most frequent errors are kept, and a last column sums the other predictions.
    """
    class_indices = list(range(len(class_names)))
    is_truncated = len(class_indices) > MAX_CLASS_COUNT
    if is_truncated:
        pairs = confusion.sort_values(ascending=False, kind="stable").index
        confused_indices = [index for pair in pairs if pair[0] != pair[1] for index in pair]
        class_indices = list(dict.fromkeys([*confused_indices, *class_indices]))[:MAX_CLASS_COUNT]
    counts = confusion.reindex(pd.MultiIndex.from_product([class_indices] * 2), fill_value=0)
    names = [class_names[index] for index in class_indices]
    table = pd.DataFrame(counts.to_numpy().reshape(len(names), -1), names, names)
    if is_truncated:
        row_totals = confusion.groupby("label").sum().reindex(class_indices, fill_value=0)
        table.insert(len(names), OTHER_CLASSES, row_totals.to_numpy() - table.to_numpy().sum(1), allow_duplicates=True)
    return table


def plot_confusion_matrix(confusion: pd.Series, class_names: Sequence[str]) -> ReportFigure:
    table = build_confusion_table(confusion, class_names)
    caption = "Counts of ID images, accepted or not. The color shows the fraction of the row."
    if len(table) < len(class_names):
        caption += f" These are the {len(table)} of {len(class_names):,} classes with the most frequent errors."
    figure, counts = ReportFigure("confusion_matrix", "Confusion matrix", caption), table.to_numpy()
    fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
    labels = [name if len(name) <= MAX_LABEL_LENGTH else f"{name[: MAX_LABEL_LENGTH - 1]}…" for name in table.columns]
    cell_size, margin = max(0.29, 0.085 * len(str(counts.max()))), 0.7 + 0.07 * max(map(len, labels))
    side = margin + max(2, cell_size * len(labels))
    with create_subplots(figure, 1, size=(side, side - 0.3 - 0.02 * max(map(len, labels)))) as (panel,):
        # The square root keeps small off-diagonal fractions visible.
        panel.imshow(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1)
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if fractions[row, column] > 0.4 else "black"
            panel.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=8, color=color)
        rotation, alignment = (45, "right") if max(map(len, labels)) > 3 else (0, "center")
        panel.set_xticks(range(len(labels)), labels, rotation=rotation, ha=alignment)
        panel.set_yticks(range(len(table)), labels[: len(table)])
        panel.set(xlabel="Predicted class", ylabel="True class")
        panel.grid(False)
    return figure
