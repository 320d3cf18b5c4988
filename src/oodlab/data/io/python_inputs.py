"""Converts the images that a Python caller passes, in any supported type, to a stream of resized pixels."""

import io
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import replace
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageSequence

from oodlab.data.io.array_axes import LAYOUTS, SINGLE_IMAGE_LAYOUTS, convert_to_nhwc, select_layout
from oodlab.data.io.arrays import ImageArrays
from oodlab.data.io.decoded_image import MAX_PIXELS, DecodedImage
from oodlab.data.io.decoding import convert_decode_errors, count_frames, decode_file, decode_pil_image, read_image
from oodlab.data.io.file_sets import create_decoding_pool, format_path
from oodlab.data.io.image_files import find_images
from oodlab.data.io.thumbnails import encode_thumbnail
from oodlab.data.io.torch_datasets import LabeledSamples, is_dataset, iterate_dataset_images
from oodlab.data.pixel_values import UINT16_RANGE, UnreadableImageError, ValueRangeError, cast_pixels
from oodlab.data.preprocessing import Preprocessing
from oodlab.errors import OodlabError

MAX_PENDING_FILE_COUNT = 32
SAMPLE_LAYOUTS = (*SINGLE_IMAGE_LAYOUTS, "NHWC", "NCHW")  # a sample of a data set with 3 axes is one image
LAYOUT_ADVICE = "Pass layout= to Guard.predict, or use 4 axes: array[None] for one image, array[..., None] for a batch."


class LoadedImage(NamedTuple):
    """`pixels` is H × W × C, uint8 or float32. It is None for an unreadable image, and `reason` gives the cause."""

    pixels: np.ndarray | None
    reason: str | None = None
    path: str | None = None
    thumbnail: bytes | None = None
    fingerprint: tuple[np.uint64, np.ndarray] | None = None  # the result of `compute_fingerprint`, if requested


class EncodedImage(NamedTuple):
    """A file that can be decoded on another thread: from `content` if that is set, otherwise from `path`."""

    path: Path | None
    content: bytes | None = None


class ImageLoader:
    """Loads paths, bytes, binary files, PIL images, arrays, tensors and nested iterables of them.

    Args:
        preprocessing: How to scale and resize each image.
        layouts: The layouts that an array may have, a subset of `LAYOUTS`.
        with_thumbnails: Whether to also encode a JPEG thumbnail of each image, before it is cropped or resized.
    """

    def __init__(
        self, preprocessing: Preprocessing, layouts: tuple[str, ...] = LAYOUTS, with_thumbnails: bool = False
    ) -> None:
        self.preprocessing, self.layouts, self.with_thumbnails = preprocessing, layouts, with_thumbnails

    def load_images(self, images: Any) -> Iterator[LoadedImage]:
        """Yield one result per image, in order. Each item of an iterable is read before the next is requested."""
        with create_decoding_pool() as pool:
            yield from self._decode_items(filter(None, self._flatten_images(images, is_transient=False)), pool)

    def load_batches(self, images: Any, batch_size: int, is_live: bool) -> Iterator[tuple[LoadedImage, ...]]:
        """Group the results of `load_images`. If `is_live`, a batch also ends before each step of an iterator."""
        if not is_live:
            yield from batched(self.load_images(images), batch_size, strict=False)
            return
        with create_decoding_pool() as pool:
            for _, available_items in groupby(self._flatten_images(images, is_transient=False), bool):
                yield from batched(self._decode_items(filter(None, available_items), pool), batch_size, strict=False)

    def _decode_items(self, items: Iterable[EncodedImage | LoadedImage], pool: Executor) -> Iterator[LoadedImage]:
        pending: deque[Future[LoadedImage] | LoadedImage] = deque()
        for item in items:
            pending.append(pool.submit(self.load_file, item) if isinstance(item, EncodedImage) else item)
            while pending and (len(pending) > MAX_PENDING_FILE_COUNT or isinstance(pending[0], LoadedImage)):
                yield _wait_for_result(pending.popleft())
        yield from map(_wait_for_result, pending)

    def _flatten_images(self, images: Any, is_transient: bool) -> Iterator[EncodedImage | LoadedImage | None]:
        """Yield the images, and None before each step of an iterator, which may block until its next frame exists.

        `is_transient` means that `images` came from an iterator, which may overwrite it in its next step.
        """
        if isinstance(images, LoadedImage):
            yield images
        elif isinstance(images, str | os.PathLike):
            root = Path(images).expanduser()
            for path in find_images(root) if root.is_dir() else [root]:
                yield EncodedImage(path, _read_bytes(path) if is_transient else None)
        elif isinstance(images, bytes | bytearray | memoryview):
            yield EncodedImage(None, bytes(images))
        elif hasattr(images, "read"):
            yield EncodedImage(None, _read_file_object(images))
        elif isinstance(images, Image.Image):
            yield self._load_pil_image(images, is_transient)
        elif isinstance(images, ImageSequence.Iterator):
            yield from (self._load_pil_image(frame.copy(), is_transient) for frame in images)
        elif isinstance(images, torch.Tensor):
            array = (images.float() if images.dtype == torch.bfloat16 else images).numpy(force=True)
            # An RGB model's input as a tensor is C × H × W by torch's convention.
            is_rgb_tensor = array.ndim == 3 and len(array) == self.preprocessing.channels == 3
            yield from self._load_array(array, is_rgb_tensor)
        elif isinstance(images, np.ndarray) and images.dtype.kind not in "OSUT":
            yield from self._load_array(np.asarray(images))
        elif isinstance(images, Iterable) and not isinstance(images, Mapping):
            step_marker = () if isinstance(images, Collection) else (None,)
            yield from step_marker
            for item in images:
                yield from self._flatten_images(item, is_transient or not isinstance(images, list | tuple))
                yield from step_marker
        else:
            raise OodlabError(
                f"Expected paths, bytes, binary files, PIL images, arrays or tensors, not {type(images).__name__}."
            )

    def load_file(self, file: EncodedImage, max_pixels: int = MAX_PIXELS) -> LoadedImage:
        """`max_pixels` limits the decoded size of `file.content`."""
        options = self.preprocessing.min_decoded_side, self.preprocessing.legacy_decoding
        path = format_path(file.path) if file.path else None
        try:
            if file.path and file.content is None:
                decoded = read_image(file.path, *options)
            else:
                suffix = file.path.suffix if file.path else ""
                decoded = decode_file(io.BytesIO(file.content or b""), suffix, *options, max_pixels)
            return self._preprocess_image(decoded)._replace(path=path)
        except UnreadableImageError as reason:
            return LoadedImage(None, str(reason), path)

    def _load_pil_image(self, image: Image.Image, is_transient: bool) -> LoadedImage:
        """A multi-frame image at frame 0 is a whole file, unless an iterator may be stepping through its frames."""
        try:
            with convert_decode_errors():
                frame_count = 1 if image.tell() else count_frames(image)
            if frame_count > 1 and not is_transient:
                return LoadedImage(None, f"has {frame_count} frames or pages: pass ImageSequence.Iterator(image)")
            loaded = self._preprocess_image(decode_pil_image(image, self.preprocessing.legacy_decoding))
            return loaded._replace(reason=f"frame 1 of {frame_count} frames" if frame_count > 1 else None)
        except UnreadableImageError as reason:
            return LoadedImage(None, str(reason))

    def _load_array(self, array: np.ndarray, is_rgb_tensor: bool = False) -> Iterator[LoadedImage]:
        if array.dtype.kind not in "buif":
            raise OodlabError(f"Expected an array of real numbers, not of {array.dtype}.")
        layouts = SINGLE_IMAGE_LAYOUTS if is_rgb_tensor and self.layouts == LAYOUTS else self.layouts
        images = convert_to_nhwc(array, select_layout(array.shape, layouts, self.preprocessing.size, LAYOUT_ADVICE))
        # Version 0.2.0 chose between 8 and 16 bits once per array.
        is_16_bit = self.preprocessing.legacy_decoding and array.dtype == np.uint16 and array.max(initial=0) > 255
        for values in images:
            try:
                loaded = self._preprocess_image(
                    DecodedImage(values, declared_range=UINT16_RANGE if is_16_bit else None)
                )
            except UnreadableImageError as reason:
                if isinstance(reason, ValueRangeError) and array.dtype.kind == "f":  # an error in the caller's code
                    raise OodlabError(f"Cannot read the array: {reason}.") from reason
                yield LoadedImage(None, str(reason))
            else:
                yield loaded

    def _preprocess_image(self, decoded: DecodedImage) -> LoadedImage:
        """The pixels are a copy, since the caller may overwrite its array."""
        pixels = decoded.convert_to_pixels(self.preprocessing)
        thumbnail = encode_thumbnail(pixels) if self.with_thumbnails else None
        return LoadedImage(self.preprocessing.resize_image(pixels).copy(), thumbnail=thumbnail)


def _wait_for_result(item: Future[LoadedImage] | LoadedImage) -> LoadedImage:
    return item if isinstance(item, LoadedImage) else item.result()


def _read_bytes(path: Path) -> bytes | None:
    with suppress(OSError):  # `read_image` reports the cause
        return path.read_bytes() if path.is_file() else None
    return None


def _read_file_object(file: Any) -> bytes:
    """Read from the start if `file` is seekable, as Pillow does."""
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise OodlabError("A file object must be open for reading in binary mode ('rb').")
    with suppress(AttributeError, OSError):
        file.seek(0)
    if not isinstance(content := file.read(), bytes):
        raise OodlabError(f"Expected bytes from {type(file).__name__}.read(), not {type(content).__name__}.")
    return content


def collect_images(images: Any, preprocessing: Preprocessing, layouts: tuple[str, ...] = LAYOUTS) -> np.ndarray:
    """Return N × H × W × C pixels, resized to `preprocessing.scaled_size`. A data set's labels are dropped."""
    if is_dataset(images):
        images, layouts = iterate_dataset_images(images), SAMPLE_LAYOUTS
    uncropped = replace(preprocessing, size=preprocessing.scaled_size, crop_fraction=1.0)  # the run applies the crop
    pixels = []
    for index, image in enumerate(ImageLoader(uncropped, layouts).load_images(images)):
        if image.pixels is None or image.reason:
            raise OodlabError(f"Cannot read {image.path or f'the image at index {index}'}: {image.reason}.")
        pixels.append(image.pixels)
    if not pixels:
        raise OodlabError("A set holds no images.")
    dtype = np.uint8 if all(image.dtype == np.uint8 for image in pixels) else np.float32
    return np.stack([cast_pixels(image, dtype) for image in pixels])


def collect_labeled_images(data: Any, classes: Sequence[str], preprocessing: Preprocessing) -> ImageArrays:
    """A label is a name, or an index into the data set's own `classes` if it has them and else into the model's."""
    samples = LabeledSamples(data, classes)
    pixels = collect_images(samples.iterate_images(), preprocessing, SAMPLE_LAYOUTS)
    return ImageArrays(pixels, *samples.encode_labels(len(pixels)))
