"""The built-in OOD sets. Each builder returns its set at the input size of the classifier."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oodlab.data.builtin import synthetic
from oodlab.data.builtin.sources import prepare_npz
from oodlab.data.image_set import ImageSet, hash_images
from oodlab.data.io.arrays import ImageArrays, read_npz
from oodlab.data.io.npz_images import StoredImages
from oodlab.data.preprocessing import Preprocessing, convert_to_pil

CROP_SIZE = 32
NOISE_SETS = ("uniform", "gaussian", "gaussian_unclipped", "gaussian_around_mean")


@dataclass(frozen=True)
class OodSetRequest:
    """The arguments of an OOD set builder.

    Attributes:
        data_dir: the directory of downloaded sets.
        limit: the maximum image count, or None.
        synthetic_count: the image count of a generated set, before `limit`.
        load_train_set: returns the ID training split, for sets that depend on it.
    """

    name: str
    preprocessing: Preprocessing
    data_dir: Path
    limit: int | None
    synthetic_count: int
    load_train_set: Callable[[], ImageSet]

    def apply_limit(self, image_count: int) -> int:
        return min(image_count, self.limit or image_count)

    def load_source(self, source: str, split: str = "test", max_count: int | None = None) -> ImageArrays:
        image_count = self.apply_limit(max_count) if max_count else self.limit
        return read_npz(prepare_npz(source, split, self.data_dir), image_count, labeled=False)


OodSetBuilder = Callable[[OodSetRequest], ImageSet]
ImageTransform = Callable[[np.ndarray], np.ndarray]


def build_downloaded_set(
    request: OodSetRequest,
    source: str,
    split: str = "test",
    transform: ImageTransform | None = None,
    has_border: bool = False,
    max_count: int | None = None,
) -> ImageSet:
    """With `has_border`, ODIN's 36 × 36 crops are passed to a 32 × 32 network without resizing, as in the paper."""
    originals, preprocessing = request.load_source(source, split, max_count).images, request.preprocessing
    images = transform(originals := _read_pixels(originals, preprocessing)) if transform else originals
    if has_border and preprocessing.size == (CROP_SIZE, CROP_SIZE):
        preprocessing = replace(preprocessing, size=(images.shape[1], images.shape[2]))
    image_set = ImageArrays(images).build_image_set(request.name, preprocessing)
    return replace(image_set, image_hashes=hash_images(originals[:])) if transform else image_set


def _read_pixels(images: np.ndarray | StoredImages, preprocessing: Preprocessing) -> np.ndarray:
    return images if isinstance(images, np.ndarray) else images.build_converter(preprocessing)(images[:])


def build_noise_set(request: OodSetRequest, sample_noise: Callable[..., np.ndarray]) -> ImageSet:
    shape = (*request.preprocessing.size, request.preprocessing.channels)
    return synthetic.generate_noise(request.name, sample_noise, request.apply_limit(request.synthetic_count), shape)


def build_noise_around_mean(request: OodSetRequest) -> ImageSet:
    mean_image = request.load_train_set().read_pixels(slice(5000)).mean(0).permute(1, 2, 0).numpy()
    return build_noise_set(request, partial(_sample_gaussian, mean=mean_image, std=0.5))


def build_photo_patches(request: OodSetRequest) -> ImageSet:
    from sklearn.datasets import load_sample_images

    patches = synthetic.sample_patches(load_sample_images().images, request.apply_limit(request.synthetic_count))
    return ImageArrays(patches).build_image_set(request.name, request.preprocessing)


def build_texture_patches(request: OodSetRequest) -> ImageSet:
    textures = _read_pixels(request.load_source("textures").images, request.preprocessing)
    patches = synthetic.sample_patches(textures, request.apply_limit(2000))
    return ImageArrays(patches).build_image_set(request.name, request.preprocessing)


def build_glyph_set(request: OodSetRequest, characters: str, margin: int = 0, count: int | None = None) -> ImageSet:
    glyphs = synthetic.render_glyphs(characters, request.apply_limit(count or request.synthetic_count), margin)
    return ImageArrays(glyphs).build_image_set(request.name, request.preprocessing)


def _sample_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.random(shape)


def _sample_gaussian(
    rng: np.random.Generator, shape: tuple[int, ...], mean: np.ndarray | float = 0, std: float = 1
) -> np.ndarray:
    return mean + rng.normal(0, std, shape)


def _sample_clipped_gaussian(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.normal(0.5, 1, shape).clip(0, 1)


def _resize_nearest(images: np.ndarray, size: int = 32) -> np.ndarray:
    resized = [np.asarray(convert_to_pil(image).resize((size, size), Image.Resampling.NEAREST)) for image in images]
    return np.stack(resized).reshape(len(images), size, size, -1)


def _crop_randomly(images: np.ndarray, border: int = 0) -> np.ndarray:
    offset_counts = np.subtract(images.shape[1:3], CROP_SIZE - 1)
    corners = synthetic.create_generator("crops").integers(offset_counts, size=(len(images), 2))
    crops = [image[y : y + CROP_SIZE, x : x + CROP_SIZE] for image, (y, x) in zip(images, corners, strict=True)]
    return np.pad(np.stack(crops), ((0, 0), (border, border), (border, border), (0, 0)))


def _bind_source(source: str, **options: Any) -> OodSetBuilder:
    return partial(build_downloaded_set, source=source, **options)


OOD_SET_BUILDERS: dict[str, OodSetBuilder] = {
    "cifar10": _bind_source("cifar10"),
    "cifar10_bw": _bind_source("cifar10", transform=Preprocessing.from_values(28, 0, 1, channels=1).resize_images),
    "cifar10_train": _bind_source("cifar10", split="train", max_count=5000),
    "cifar100": _bind_source("cifar100"),
    "cifar100_train": _bind_source("cifar100", split="train", max_count=5000),
    "mnist": _bind_source("mnist"),
    "notmnist": _bind_source("notmnist"),
    "omniglot": _bind_source("omniglot", transform=lambda images: 255 - _resize_nearest(images, 28)),
    "omniglot_antialiased": _bind_source("omniglot", transform=lambda images: 255 - images),
    "svhn": _bind_source("svhn"),
    "textures": _bind_source("textures"),
    "places": _bind_source("places", split="val"),
    "places_nearest": _bind_source("places", split="val", transform=_resize_nearest),
    "isun": _bind_source("isun"),
    "tinyimagenet": _bind_source("tinyimagenet"),
    "tinyimagenet_crop": _bind_source("tinyimagenet", transform=partial(_crop_randomly, border=2), has_border=True),
    "tinyimagenet_crop_unframed": _bind_source("tinyimagenet", transform=_crop_randomly),
    "tinyimagenet_resize": _bind_source("tinyimagenet", transform=_resize_nearest),
    "odin_tinyimagenet_crop": _bind_source("odin_tinyimagenet_crop", has_border=True),
    "odin_tinyimagenet_resize": _bind_source("odin_tinyimagenet_resize"),
    "lsun_crop": _bind_source("odin_lsun_crop", has_border=True),
    "lsun_resize": _bind_source("odin_lsun_resize"),
    "uniform": partial(build_noise_set, sample_noise=_sample_uniform),
    "gaussian": partial(build_noise_set, sample_noise=_sample_clipped_gaussian),
    "gaussian_unclipped": partial(build_noise_set, sample_noise=_sample_gaussian),
    "gaussian_around_mean": build_noise_around_mean,
    "photo_patches": build_photo_patches,
    "texture_patches": build_texture_patches,
    "letters": partial(build_glyph_set, characters=synthetic.LETTERS),
    "symbols": partial(build_glyph_set, characters=synthetic.SYMBOLS),
    "glyphs": partial(build_glyph_set, characters=synthetic.LETTERS + synthetic.SYMBOLS, margin=4, count=2000),
}
