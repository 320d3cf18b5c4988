"""Recommendations for a guard, each triggered by one poor result."""

from scipy.stats import binom

from oodlab.evaluation.guard_metrics import GuardSummary, Rate

MAX_OOD_ACCEPTANCE = 0.2
MAX_ID_SHORTFALL = 0.02  # below `guard.accept`
MAX_CLASS_SHORTFALL = 0.1  # below the acceptance of all ID images
MIN_ACCEPTED_ACCURACY = 0.9
MAX_INTERVAL_WIDTH = 0.2
SIGNIFICANCE_LEVEL = 0.05
MAX_LISTED_COUNT = 3


def recommend_actions(summary: GuardSummary) -> list[str]:
    """Return one paragraph per poor result. Text between backticks is a config override."""
    checks = (
        _check_ood_sets_exist,
        _check_ood_acceptance,
        _check_noise_acceptance,
        _check_id_acceptance,
        _check_class_acceptance,
        _check_accuracy,
        _check_sample_sizes,
    )
    return [advice for check in checks if (advice := check(summary))]


def _check_ood_sets_exist(summary: GuardSummary) -> str | None:
    if summary.ood_acceptance is not None:
        return None
    alternative = ", or hold out classes with `'data.unknown_classes=[NAME]'`" if len(summary.classes) > 2 else ""
    return (
        "Test the guard on real OOD images before you deploy it. Put images that it should reject in a "
        f"directory and add `'ood.test=[DIRECTORY]'`{alternative}."
    )


def _check_ood_acceptance(summary: GuardSummary) -> str | None:
    overall = summary.ood_acceptance.value if summary.ood_acceptance else summary.held_out_class_acceptance
    groups = {name: rates.acceptance for name, rates in summary.ood_sets.items() if len(summary.ood_sets) > 1}
    groups |= {f"{set_name}/{name}": rates.acceptance for (set_name, name), rates in summary.unknown_classes.items()}
    high_rates = {
        name: rate
        for name, rate in sorted(groups.items(), key=lambda item: -item[1].value)
        if _is_significant(binom.sf(rate.successes - 1, rate.image_count, MAX_OOD_ACCEPTANCE), len(groups))
    }
    if not high_rates and (overall is None or overall <= MAX_OOD_ACCEPTANCE):
        return None
    problem = f"The guard {'accepts' if summary.ood_acceptance else 'is estimated to accept'} many OOD images"
    recommendation = (
        "Give it other examples of such images with `ood.validation=DIRECTORY`"
        if summary.detector == "auto"
        else "Use `auto` as `guard.detector`"
    )
    return (
        f"{problem}{f', especially {_format_rates(high_rates)}' if high_rates else ''}. {recommendation}, use a larger "
        "backbone such as `model=dinov2_base`, or lower `guard.accept`, which also rejects more ID images."
    )


def _check_noise_acceptance(summary: GuardSummary) -> str | None:
    rates = {name: rates.acceptance for name, rates in summary.noise_sets.items()}
    high_rates = {name: rate for name, rate in rates.items() if rate.value > MAX_OOD_ACCEPTANCE}
    if not high_rates:
        return None
    return (
        f"The guard accepts noise: {_format_rates(high_rates)}. Check the weights and the normalization, and compare "
        "other detectors with `detectors=all`."
    )


def _check_id_acceptance(summary: GuardSummary) -> str | None:
    if summary.id_acceptance.interval[1] >= summary.target_acceptance - MAX_ID_SHORTFALL:
        return None
    return (
        f"The guard rejects more ID images than the intended {100 * (1 - summary.target_acceptance):g}%. "
        f"The {summary.calibration_image_count:,} calibration images are too few, or differ from the tested ones. "
        "Add images from the conditions in which it will run, or raise `guard.accept`."
    )


def _check_class_acceptance(summary: GuardSummary) -> str | None:
    expected = summary.id_acceptance.value
    rates = {name: rates.acceptance for name, rates in summary.classes.items() if rates.acceptance.image_count}
    low_rates = {
        name: rate
        for name, rate in sorted(rates.items(), key=lambda item: item[1].value)
        if rate.value < expected - MAX_CLASS_SHORTFALL and _is_significant(binom.cdf(*rate, expected), len(rates))
    }
    if not low_rates:
        return None
    return (
        f"The guard accepts too few images of {_format_rates(low_rates)}. Add more varied training images of "
        f"{'these classes' if len(low_rates) > 1 else 'this class'}, and check the labels."
    )


def _check_accuracy(summary: GuardSummary) -> str | None:
    accuracy = summary.accepted_accuracy
    if not accuracy.image_count or accuracy.value >= MIN_ACCEPTED_ACCURACY:
        return None
    label, prediction = (summary.class_names[index] for index in summary.misclassification_counts.index[0])
    return (
        f"The classifier is wrong on {1 - accuracy.value:.1%} of the accepted ID images. Its most frequent error is "
        f"“{label}” predicted as “{prediction}”. Check the labels, add training images, or set `guard.error_rate` to "
        "flag low-confidence predictions."
    )


def _check_sample_sizes(summary: GuardSummary) -> str | None:
    samples = [
        f"{rate.image_count:,} {kind}"
        for kind, rate in (("ID", summary.id_acceptance), ("OOD", summary.ood_acceptance))
        if rate and rate.interval[1] - rate.interval[0] > MAX_INTERVAL_WIDTH
    ]
    if not samples:
        return None
    return (
        f"With only {' and '.join(samples)} images, the measurement is imprecise. "
        "100 images narrow an interval to ±10 points or less."
    )


def _is_significant(p_value: float, test_count: int) -> bool:
    """Apply the Bonferroni correction: among many small classes, some have an extreme rate by chance."""
    return p_value < SIGNIFICANCE_LEVEL / test_count


def _format_rates(rates: dict[str, Rate]) -> str:
    listed = [f"“{name}” ({rate.successes:,} of {rate.image_count:,})" for name, rate in rates.items()]
    remainder = f" and {len(listed) - MAX_LISTED_COUNT} more" if len(listed) > MAX_LISTED_COUNT else ""
    return ", ".join(listed[:MAX_LISTED_COUNT]) + remainder
