"""An on-disk tensor cache, keyed by a hash of all inputs, that concurrent processes can share."""

import hashlib
import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from safetensors.torch import load, save
from torch import Tensor

from oodlab.files import write_bytes

log = logging.getLogger(__name__)

CHECKSUM_BYTES = 4


def get_default_cache_directory() -> Path:
    return Path(os.environ.get("OODLAB_CACHE_DIR") or user_cache_path("oodlab") / "passes")


class Cache:
    """A least-recently-used cache of tensor dictionaries. A corrupt entry is a miss, and a write error disables it.

    Args:
        directory: The cache directory. None means $OODLAB_CACHE_DIR, or the user's cache directory.
        max_bytes: The size limit. 0 disables the cache.
    """

    def __init__(self, directory: Path | None = None, max_bytes: float = 0) -> None:
        self.directory = (directory or get_default_cache_directory()).absolute()
        self.max_bytes = max_bytes
        self._unchecked_bytes = max_bytes

    def __bool__(self) -> bool:
        return self.max_bytes > 0

    def get(self, key: str) -> dict[str, Tensor] | None:
        if self:
            with suppress(OSError):
                stored = self._get_entry_path(key).read_bytes()
                if (content := stored[CHECKSUM_BYTES:]) and _compute_checksum(content) == stored[:CHECKSUM_BYTES]:
                    os.utime(self._get_entry_path(key))
                    return load(content)
        return None

    def put(self, key: str, tensors: dict[str, Tensor]) -> None:
        if not self:
            return
        content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        with self._disable_on_error():
            write_bytes(self._get_entry_path(key), _compute_checksum(content) + content)
            self._unchecked_bytes += len(content)
            if self._unchecked_bytes > 0.1 * self.max_bytes:
                self._evict_entries(0.9 * self.max_bytes)

    @contextmanager
    def lock_entry(self, key: str) -> Iterator[None]:
        """Lock `key` while its value is computed, so that a concurrent job waits instead of recomputing it."""
        with ExitStack() as locks:
            if self:
                with self._disable_on_error():
                    locks.enter_context(FileLock(self.directory / "locks" / self._get_entry_path(key).name[:2]))
            yield

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.info(
                f"Continuing without the cache, as {self.directory} cannot be written: "
                f"{error.strerror or error.__cause__}"
            )
            self.max_bytes = 0

    def _get_entry_path(self, key: str) -> Path:
        return self.directory / f"{hashlib.sha256(key.encode()).hexdigest()}.pass"

    def _evict_entries(self, remaining_bytes: float) -> None:
        entries = []
        for path in self.directory.glob("[!.]*.pass"):
            with suppress(FileNotFoundError):  # a concurrent job evicted it
                entries.append((path.stat(), path))
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns, reverse=True):
            remaining_bytes -= status.st_size
            if remaining_bytes < 0:
                with suppress(FileNotFoundError, PermissionError):  # Windows cannot delete a file that is open
                    path.unlink()
        self._unchecked_bytes = 0


def _compute_checksum(content: bytes) -> bytes:
    """After a power failure, a file can have the right length and contain zeroed blocks."""
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES)
