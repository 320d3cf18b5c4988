"""Selects a sweep's best candidate by its mean over seeds."""

from collections.abc import Collection

import pandas as pd

from oodlab.evaluation.tuning import OBJECTIVES, rank_grid_points


def average_over_seeds(rows: pd.DataFrame) -> pd.DataFrame:
    """Return one grid point per detector and candidate, with the mean metrics and the sorted tuple `seeds`.

    Args:
        rows: One per run and detector, with the metrics and these columns: `candidate` identifies the settings,
            `replicate` the trained network and `seed` its seed; `is_in_sample` marks a detector that was fitted to
            the images of its metrics. A replicate that a candidate has twice counts once.
    """
    grouped = rows.drop_duplicates(["detector", "candidate", "replicate"]).groupby(
        ["detector", "candidate"], sort=False
    )
    seeds = grouped["seed"].agg(lambda values: tuple(sorted(values))).rename("seeds")
    means = grouped[list(OBJECTIVES)].mean(skipna=False)
    return means.join([seeds, grouped["is_in_sample"].any()]).reset_index()


def select_compared_detectors(rows: pd.DataFrame, swept_keys: Collection[str]) -> pd.DataFrame:
    """If only some detectors' settings are swept, drop the other detectors' rows."""
    paths = [key.lstrip("+").split(".") for key in swept_keys]
    if paths and all(path[0] == "detectors" and len(path) > 2 for path in paths):
        return rows[rows["detector"].isin([path[1] for path in paths])]
    return rows


def has_all_seeds(points: pd.DataFrame) -> pd.Series:
    """Return, for each grid point, whether it has every seed that any point has, and as many replicates."""
    all_seeds, count = set().union(*points["seeds"]), points["seeds"].map(len).max()
    return points["seeds"].map(lambda seeds: set(seeds) == all_seeds and len(seeds) == count).astype(bool)


def select_best_point(points: pd.DataFrame, metric: str) -> pd.Series | None:
    """Return the best out-of-sample point that has all seeds. The candidate's other detectors break a tie."""
    eligible = points[has_all_seeds(points) & ~points["is_in_sample"] & points[metric].notna()]
    candidate_means = eligible.groupby("candidate")[list(OBJECTIVES)].transform("mean")
    ranked = rank_grid_points(eligible.loc[rank_grid_points(candidate_means, metric).index], metric)
    return ranked.iloc[0] if len(ranked) else None
