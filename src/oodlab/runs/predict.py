"""`oodlab predict`: write a guard's verdict for each image."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from oodlab.data.io.image_files import require_images
from oodlab.errors import OodlabError
from oodlab.files import create_new_file
from oodlab.progress import track_progress
from oodlab.report.neighbor_thumbnails import NeighborThumbnails
from oodlab.report.review_page import list_review_files, write_review_page
from oodlab.report.verdict_writers import WRITERS, tabulate_explanations
from oodlab.scoring.file_drift import FileDriftTest
from oodlab.scoring.guard import Explanation, Guard
from oodlab.scoring.neighbor_index import NO_INDEX_MESSAGE

log = logging.getLogger(__name__)

FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".txt": "table",
    ".html": "html",
    ".htm": "html",
}
PAGE_NEIGHBOR_COUNT = 3


def run_predict(
    guard: Guard,
    paths: Sequence[Path],
    output_path: Path | None,
    output_format: str | None,
    neighbor_count: int | None = None,
    guard_directory: Path | None = None,
) -> None:
    """`guard_directory` is where `guard` was loaded from. A page looks there for the run's training files."""
    output_format = output_format or (FORMAT_BY_SUFFIX.get(output_path.suffix.lower()) if output_path else "table")
    if output_format is None:
        raise OodlabError(f"Cannot infer the format of {output_path}. Name it .csv, .jsonl or .html, or give --format.")
    require_images(paths)

    if is_page := output_format == "html":
        paths = list_review_files(paths)
        if neighbor_count is None and guard.neighbor_index is None:
            log.info(NO_INDEX_MESSAGE)
        elif neighbor_count is None:
            neighbor_count = PAGE_NEIGHBOR_COUNT
    explanations = guard.explain(paths, neighbor_count=neighbor_count or 0, thumbnails=is_page)
    if output_path or not sys.stdout.isatty():
        explanations = track_progress(explanations, "Predicting", len(paths) if is_page else None)
    counts = Counter(known=0, unknown=0, unreadable=0)
    drift_test = FileDriftTest(guard.calibration)

    def count_verdicts() -> Iterator[Explanation]:
        for explanation in explanations:
            counts[explanation.verdict.verdict] += 1
            drift_test.add_verdict(explanation.verdict)
            yield explanation

    with ExitStack() as stack:
        file = sys.stdout
        if output_path:
            file = stack.enter_context(
                stack.enter_context(create_new_file(output_path)).open("w", encoding="utf-8", newline="")
            )
        if is_page:
            write_review_page(file, paths, count_verdicts(), NeighborThumbnails(guard, guard_directory))
        else:
            WRITERS[output_format](file, *tabulate_explanations(guard, count_verdicts(), neighbor_count or 0))
    log.info(
        ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
        + (f"; written to {output_path}" if output_path else "")
    )
    if drift_warning := drift_test.format_warning():
        log.warning(drift_warning)
    if counts["unreadable"] == counts.total():
        raise OodlabError("No image could be read.")
