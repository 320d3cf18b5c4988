"""Checks that a faster setting preserves results: python -m benchmarks.agreement REFERENCE_RUN FAST_RUN"""

import sys
from pathlib import Path

import pandas as pd

TOLERANCES = pd.Series({"auroc": 0.1, "fpr95": 0.5})


def main(reference_run: str, fast_run: str) -> None:
    tables = [
        pd.read_csv(Path(run, "results.csv"), index_col=["detector", "task", "set"])
        for run in (reference_run, fast_run)
    ]
    if not tables[0].index.equals(tables[1].index):
        sys.exit("The runs differ in their detectors or sets.")
    differences = (tables[1][TOLERANCES.index] - tables[0][TOLERANCES.index]).dropna()
    print(
        differences.round(2).to_string(),
        f"\nLargest differences: {differences.abs().max().round(2).to_dict()}",
        sep="\n",
    )
    if (differences.abs() > TOLERANCES).any(axis=None):
        sys.exit(f"The differences exceed the tolerances {TOLERANCES.to_dict()}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
