"""Downloads and verifies archives with pooch."""

import logging
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import pooch

from oodlab.errors import OodlabError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
RETRY_COUNT = 3  # pooch waits 1, 2 and 3 seconds before the retries


@dataclass(frozen=True)
class Archive:
    """The `url` of a file and its expected `md5` checksum."""

    url: str
    md5: str

    @property
    def filename(self) -> str:
        return PurePosixPath(urlsplit(self.url).path).name


def fetch_archive(archive: Archive, directory: Path) -> Path:
    """Return the verified archive in `directory`, downloading it if absent. The caller must lock `directory`."""
    path = directory / archive.filename
    try:
        if not path.exists():
            _download_archive(archive, path)
        elif (md5 := pooch.file_hash(str(path), "md5")) != archive.md5:  # pooch would overwrite the user's file
            _reject_html(path, str(path))
            raise ValueError(f"{path} has the wrong checksum (MD5 {md5}, expected {archive.md5})")
    except ValueError as error:
        raise OodlabError(str(error).rstrip(".")) from error
    return path


def _download_archive(archive: Archive, path: Path) -> None:
    # A fixed staging directory lets the next run remove the temporary file of a killed process.
    staging_directory = path.with_name(".download")
    registry, urls = {path.name: f"md5:{archive.md5}"}, {path.name: archive.url}
    fetcher = pooch.Pooch(staging_directory, "", registry, urls, retry_if_failed=RETRY_COUNT)
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        pooch.get_logger().addFilter(_forward_log_record)
        cleanup.callback(pooch.get_logger().removeFilter, _forward_log_record)
        Path(fetcher.fetch(path.name, downloader=_download_file)).replace(path)


def _download_file(url: str, output_file: str, fetcher: pooch.Pooch) -> None:
    Path(output_file).unlink()  # pooch created it with mode 0600, which other users of a data directory cannot read
    show_progress = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    pooch.HTTPDownloader(show_progress, chunk_size=65_536, timeout=TIMEOUT_SECONDS)(url, output_file, fetcher)
    _reject_html(Path(output_file), f"the response from {url}")


def _reject_html(path: Path, description: str) -> None:
    """Raise ValueError, on which pooch retries. No supported archive format starts with "<"."""
    with path.open("rb") as file:
        if file.read(1024).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise ValueError(f"{description} is an HTML page, not the archive (a login, quota or proxy error)")


def _forward_log_record(record: logging.LogRecord) -> bool:
    """Redirect a record of pooch's logger, which is outside the logging hierarchy, to oodlab's."""
    log.info(record.getMessage())
    return False
