"""The report's section on likely problems in the training images."""

from collections.abc import Sequence
from pathlib import PurePath

import pandas as pd

from oodlab.data.image_set import ImageSet
from oodlab.report.galleries import MAX_THUMBNAIL_COUNT, Gallery, build_thumbnails
from oodlab.report.html_page import Section

GALLERY_TITLES = {
    "blank": "Blank frames",
    "wrong_label": "Possibly wrong labels",
    "ood": "Atypical or OOD images",
    "duplicate": "Duplicates",
}


def build_data_issues_section(issues: pd.DataFrame, images: ImageSet, classes: Sequence[str]) -> Section:
    """`issues` is the result of `find_data_issues(images, …)`."""
    galleries = []
    for issue_type, title in GALLERY_TITLES.items():
        if len(rows := issues[issues["issue_type"] == issue_type]):
            top_rows = rows.head(MAX_THUMBNAIL_COUNT)
            captions = [_format_caption(row, images, classes) for _, row in top_rows.iterrows()]
            title = f"{title}: {len(rows):,}" + f", of which the first {len(top_rows)}" * (len(rows) > len(top_rows))
            galleries.append(
                Gallery(f"data_issues_{issue_type}", title, build_thumbnails(images, top_rows.index, captions))
            )
    explanation = (
        "The score, in standard deviations, says how atypical an image is for its label. The least typical tenth is "
        "listed even in clean data, so review from the top until the images look right, then train again."
    )
    return Section("Data issues", [describe_data_issues(issues), explanation], galleries=galleries)


def describe_data_issues(issues: pd.DataFrame) -> str:
    counts = issues["issue_type"].value_counts()
    certain = [f"{GALLERY_TITLES[name]}: {counts[name]:,}." for name in ("blank", "duplicate") if name in counts]
    return " ".join(
        [f"data_issues.csv lists {len(issues):,} training images to review, most suspicious first.", *certain]
    )


def _format_caption(row: pd.Series, images: ImageSet, classes: Sequence[str]) -> str:
    assert images.labels is not None
    details = {
        "wrong_label": f", resembles “{classes[row['suggested_label']]}”",
        "duplicate": f", copy of {PurePath(str(images.ids[row['original']])).name}",
    }
    return f"Labeled “{classes[images.labels[row.name]]}”{details.get(row['issue_type'], '')}; score {row['score']:.1f}"
