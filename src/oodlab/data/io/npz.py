"""Reads the members of an .npz archive. Each header is validated first, and a large array stays on disk."""

import math
import os
import struct
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile, gettempdir
from typing import IO, Any, Literal

import numpy as np

from oodlab.errors import OodlabError
from oodlab.progress import track_progress

MAX_NPZ_BYTES = 16 * 2**30
MAX_LOADED_BYTES = 2**28
BLOCK_BYTES = 2**24


@dataclass(frozen=True, eq=False)
class DiskArray:
    """An array at byte `offset` of the open `file`. Pickling stores `path`, by which another process reopens it.

    Each read maps the file again: with a persistent map, every page read would count toward the process's RSS.
    """

    file: IO[bytes]
    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    order: Literal["C", "F"]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.array(np.memmap(self.file, self.dtype, "r", self.offset, self.shape, self.order)[rows])

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_disk_array, (self.path, self.offset, self.dtype, self.shape, self.order)

    def __del__(self) -> None:
        self.file.close()


class NpzMember:
    """One array in `archive`. The constructor reads only the header, and raises ValueError if it is invalid."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self._archive, self._entry = archive, entry
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
            raise ValueError("it is encrypted, or uses a compression method that NumPy does not write")
        with archive.open(entry) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            )
            self.shape, self._is_fortran, self.dtype = read_header(file)
            self._header_size = file.tell()
        self.nbytes, stored_bytes = math.prod(self.shape) * self.dtype.itemsize, entry.file_size - self._header_size
        if self.dtype.hasobject:
            raise ValueError(f"{entry.filename} holds Python objects, and loading those could run code")
        if self.nbytes != stored_bytes or min(self.shape, default=0) < 0:
            raise ValueError(f"{entry.filename} claims the shape {self.shape}, but holds {stored_bytes:,} bytes")

    def load_array(self) -> np.ndarray:
        if self.nbytes > MAX_LOADED_BYTES or not self.dtype.itemsize:
            raise ValueError(f"{self._entry.filename} has no size, or is over {MAX_LOADED_BYTES >> 20} MiB")
        with self._archive.open(self._entry) as file:
            return np.lib.format.read_array(file)

    def read_first_rows(self, limit: int | None) -> np.ndarray | DiskArray:
        """Return `array[:limit]`. Above `MAX_LOADED_BYTES` it stays on disk, in a temporary file if compressed."""
        if self.nbytes <= MAX_LOADED_BYTES:
            return self.load_array()[:limit]
        row_count = len(range(self.shape[0])[: None if self._is_fortran else limit])
        is_compressed = self._entry.compress_type != zipfile.ZIP_STORED
        path = Path(str(self._archive.filename)).absolute()
        file, path = _create_temporary_file() if is_compressed else (path.open("rb"), path)
        offset = 0 if is_compressed else _read_data_offset(file, self._entry) + self._header_size
        array = DiskArray(
            file, path, offset, self.dtype, (row_count, *self.shape[1:]), "F" if self._is_fortran else "C"
        )
        self._read_blocks(self.nbytes // self.shape[0] * row_count, file if is_compressed else None)
        return array[:limit] if len(array) > (limit or row_count) else array

    def _read_blocks(self, size: int, destination: IO[bytes] | None) -> None:
        """Read `size` bytes and append them to `destination`, if given. zipfile verifies the CRC at the end."""
        starts = range(0, size, BLOCK_BYTES)
        with self._archive.open(self._entry) as file:
            file.read(self._header_size)
            for start in track_progress(starts, f"Reading {self._archive.filename}", len(starts), "blocks"):
                if len(block := file.read(expected_size := min(BLOCK_BYTES, size - start))) < expected_size:
                    raise ValueError(f"{self._entry.filename} ends early")
                if destination:
                    _append_block(destination, block)


def list_npz_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    if sum(entry.file_size for entry in archive.infolist()) > MAX_NPZ_BYTES:
        raise OodlabError(f"{archive.filename} unpacks to over {MAX_NPZ_BYTES >> 30} GiB. Use a directory of images.")
    return {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}


def _open_disk_array(path: Path, *layout: Any) -> DiskArray:
    return DiskArray(path.open("rb"), path, *layout)


def _create_temporary_file() -> tuple[IO[bytes], Path]:
    """Return a file and a path to it. On Linux the file is anonymous, so that a killed process leaves nothing."""
    if sys.platform == "linux":
        file = TemporaryFile()  # noqa: SIM115
        return file, Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    file = NamedTemporaryFile(delete_on_close=False)  # noqa: SIM115
    return file, Path(file.name)


def _read_data_offset(file: IO[bytes], entry: zipfile.ZipInfo) -> int:
    """A local header has 30 bytes, which end with the lengths of the name and the extra field that follow it."""
    file.seek(entry.header_offset)
    return entry.header_offset + 30 + sum(struct.unpack("<26x2H", file.read(30)))


def _append_block(file: IO[bytes], block: bytes) -> None:
    try:
        file.write(block)
        file.flush()
    except OSError as error:
        advice = "Set TMPDIR to a directory with free space, or save it with np.savez, which is read in place."
        raise OodlabError(f"Cannot decompress an .npz file in {gettempdir()}: {error.strerror}. {advice}") from error
