"""The page of `oodlab predict --out review.html`. It is written as the verdicts arrive, and sorts them itself."""

import hashlib
import os
import uuid
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from jinja2 import Environment, PackageLoader

from oodlab.data.io.file_sets import format_path
from oodlab.data.io.image_files import find_images
from oodlab.errors import OodlabError
from oodlab.files import escape_csv_formula
from oodlab.report.neighbor_thumbnails import NeighborThumbnails
from oodlab.scoring.guard import Explanation

MAX_IMAGE_COUNT = 50_000  # about 500 MB
SCRIPT_FILE = Path(__file__).with_name("templates") / "review.js"


def list_review_files(paths: Iterable[Path]) -> list[Path]:
    """Return the absolute path of each image in `paths`, once."""
    files: dict[Path, None] = {}
    for path in paths:
        for file in find_images(path) if path.is_dir() else [path]:
            files[file.absolute()] = None
            if len(files) > MAX_IMAGE_COUNT:
                raise OodlabError(
                    f"A review page holds at most {MAX_IMAGE_COUNT:,} images. Give fewer, or write a .csv file."
                )
    return list(files)


def write_review_page(
    file: TextIO, files: Sequence[Path], explanations: Iterable[Explanation], thumbnails: NeighborThumbnails
) -> None:
    """`explanations` has one item, with a thumbnail, for each of the absolute paths `files`."""
    common_prefix = os.path.commonprefix([path.parent.parts for path in files])  # noqa: RUF071

    def iterate_images() -> Iterator[dict[str, Any]]:
        for path, explanation in zip(files, explanations, strict=True):
            thumbnails.add_explanation(explanation)
            yield explanation.verdict._asdict() | {
                "name": format_path(Path(*path.parts[len(common_prefix) :])),
                "csv_path": escape_csv_formula(explanation.verdict.path),
                "thumbnail": explanation.thumbnail and _encode_base64(explanation.thumbnail),
                "neighbors": [[neighbor.row, round(neighbor.similarity, 4)] for neighbor in explanation.neighbors],
            }

    def iterate_training_images() -> Iterator[dict[str, Any]]:
        for neighbor, thumbnail in thumbnails.iterate_thumbnails():
            encoded = thumbnail and _encode_base64(thumbnail)
            yield {"row": neighbor.row, "path": neighbor.path, "label": neighbor.label, "thumbnail": encoded}

    script = SCRIPT_FILE.read_text(encoding="utf-8")
    environment = Environment(loader=PackageLoader("oodlab.report"), autoescape=True, trim_blocks=True)
    file.writelines(
        environment.get_template("review.html").generate(
            directory=format_path(Path(*common_prefix)),
            page_id=uuid.uuid4().hex,
            script=script,
            script_digest=_encode_base64(hashlib.sha256(script.encode()).digest()),
            images=iterate_images(),
            training_images=iterate_training_images(),
        )
    )


def _encode_base64(content: bytes) -> str:
    return b64encode(content).decode()
