"""Describes a recalibration in words and as a table."""

from itertools import islice

from scipy.stats import beta

from oodlab.scoring.recalibration.recalibrate import EXAMPLES, AcceptanceRates, Recalibration

COLUMNS = ("Accepted, %", "Old guard, its own images", "Old guard, new images", "New guard, new images")


def build_rate_rows(result: Recalibration) -> list[list[str]]:
    """Return the cells below `COLUMNS`."""
    rates: dict[str, AcceptanceRates] = {"ID images": result.id_rates}
    rates |= {f"OOD, estimated from the {source}": values for source, values in result.estimated_rates.items()}
    rates |= {"These OOD examples": result.example_rates} if result.example_rates else {}
    return [[name, *("" if rate is None else f"{100 * rate:.1f}" for rate in row)] for name, row in rates.items()]


def describe_recalibration(result: Recalibration) -> list[str]:
    calibration, id_rates = result.guard.calibration, result.id_rates
    count, rank = len(calibration.scores), calibration.threshold_rank
    low, high = beta.interval(0.95, count + 1 - rank, rank)
    sentences = [
        f"The new guard accepts an expected {id_rates.after:.1%} [{100 * low:.1f}, {100 * high:.1f}] of ID images like "
        f"these {count:,}. The old guard accepts {id_rates.before:.1%} of them."
    ]
    for source, (_, before, after) in islice(result.estimated_rates.items(), 1):  # real images come first
        points = round(100 * after) - round(100 * before)
        sentences.append(
            f"Estimated {'gain' if points < 0 else 'loss'} of detection: {abs(points)} points. Judging by the "
            f"{source}, the old guard accepts about {before:.0%} of unknown images, and the new one {after:.0%}."
        )
    if not result.estimated_rates:
        direction = "more" if id_rates.after > id_rates.before else "fewer"
        sentences.append(
            "The old guard holds no OOD scores, so the loss of detection cannot be estimated. A threshold that accepts "
            f"{direction} ID images also accepts {direction} OOD images."
            + ("" if result.example_rates else " Give some with --ood to measure it.")
        )
    if rates := result.example_rates:
        sentences.append(
            f"Of the OOD examples, each scored as if it were new, the old guard accepts {rates.before:.0%} and the new "
            f"guard {rates.after:.0%}."
        )
    if result.estimated_rates.keys() - {EXAMPLES} and result.has_learned_examples:
        sentences.append(
            "Estimates from other sources leave out what the detector learned from OOD examples, so they overstate the "
            "acceptance of images that resemble those."
        )
    return sentences
