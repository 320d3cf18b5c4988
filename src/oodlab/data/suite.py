"""A suite of OOD sets: validation of its entries, and loading them as image sets."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from oodlab.data.builtin.synthetic import create_generator
from oodlab.data.image_set import ImageSet
from oodlab.data.io.arrays import ImageArrays, read_npz
from oodlab.data.io.file_sets import read_image_files
from oodlab.data.io.image_files import find_images
from oodlab.data.io.image_lists import LIST_SUFFIX, ImageList
from oodlab.data.ood_sets import NOISE_SETS, OOD_SET_BUILDERS, OodSetRequest
from oodlab.data.splits import ID_SET, UNKNOWN_SET
from oodlab.data.transforms.corruptions import CORRUPTIONS, GRADES, Corruption
from oodlab.errors import OodlabError, require_choice

POOLED, AVERAGE, NEAR, FAR = "All", "Average", "Near", "Far"
MEANS = (NEAR, FAR, AVERAGE)


@dataclass(frozen=True)
class Suite:
    """The OOD sets of a run, each a built-in name or a path, and their evaluation protocol.

    Attributes:
        test, validation: the sets that are reported, and the sets that select settings.
        near, far: the names or paths of the sets that the "Near" and "Far" rows average.
        recipes: maps an entry to the key of `OOD_SET_BUILDERS` that builds it in this suite.
        id_images: "all", or "correct" to use only the correctly classified ID images.
        corruptions, grades: each pair adds a corrupted copy of the evaluated ID split.
    """

    name: str
    test: Sequence[str]
    validation: Sequence[str] = ()
    near: Sequence[str] = ()
    far: Sequence[str] = ()
    recipes: dict[str, str] = field(default_factory=dict)
    id_images: str = "all"
    corruptions: Sequence[str] = ()
    grades: Sequence[int] = GRADES
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # sets passed in Python, by name

    def __post_init__(self) -> None:
        require_choice("ood.id_images", self.id_images, ("all", "correct"))
        for entry in (*self.test, *self.validation):
            self._validate_entry(entry)
        for key, values, choices in (("corruptions", self.corruptions, CORRUPTIONS), ("grades", self.grades, GRADES)):
            if not isinstance(values, list | tuple) or not set(map(str, values)) <= set(map(str, choices)):
                raise OodlabError(f"ood.{key} is a list of any of {', '.join(map(str, choices))}, not {values!r}.")

    @property
    def id_subset(self) -> str:
        return f"{'all' if self.id_images == 'all' else 'the correctly classified'} ID images"

    @property
    def shifts(self) -> list[Corruption]:
        grades = sorted(set(map(int, self.grades)))
        return [Corruption(corruption, grade) for corruption in dict.fromkeys(self.corruptions) for grade in grades]

    @property
    def noise_set_names(self) -> list[str]:
        """The built-in noise sets. A user's directory or array is never one, whatever its name."""
        entries = [entry for entry in (*self.test, *self.validation) if entry not in self.arrays]
        return [entry for entry in entries if self.recipes.get(entry, entry) in NOISE_SETS]

    def is_noise_only(self, set_names: Collection[str]) -> bool:
        return bool(set_names) and set(set_names) <= set(self.noise_set_names)

    def _validate_entry(self, entry: str) -> None:
        if self.recipes.get(entry, entry) not in OOD_SET_BUILDERS | self.arrays and not Path(entry).exists():
            if entry.endswith(LIST_SUFFIX):
                raise OodlabError(f"There is no image list at {entry}. An openood suite looks in ood.hints.root.")
            builtin_names = ", ".join(sorted(OOD_SET_BUILDERS))
            raise OodlabError(f"Unknown OOD set '{entry}': it is not a directory, a file or one of {builtin_names}.")

    def load_sets(self, entries: Sequence[str], request: OodSetRequest) -> list[ImageSet]:
        names = assign_set_names(entries, reserved=[shift.name for shift in self.shifts])
        return [self._load_set(entry, replace(request, name=name)) for entry, name in names.items()]

    def _load_set(self, entry: str, request: OodSetRequest) -> ImageSet:
        self._validate_entry(entry)
        if entry in self.arrays:
            return ImageArrays(self.arrays[entry][: request.limit]).build_image_set(request.name, request.preprocessing)
        if build_set := OOD_SET_BUILDERS.get(self.recipes.get(entry, entry)):
            return build_set(request)
        return read_unlabeled_set(Path(entry), request)


def read_unlabeled_set(path: Path, request: OodSetRequest) -> ImageSet:
    if path.suffix.lower() == ".npz":
        return read_npz(path, request.limit, labeled=False).build_image_set(request.name, request.preprocessing)
    if path.is_dir():
        paths = list(find_images(path))
    elif path.suffix.lower() == LIST_SUFFIX:
        image_list = ImageList.read(path)
        paths = list(map(image_list.find_image_root().joinpath, image_list.names))
    else:
        paths = [path]
    if not paths:
        raise OodlabError(f"The set '{request.name}' holds no readable images.")
    sampled_indices = sorted(create_generator("limit").permutation(len(paths))[: request.limit])
    return read_image_files(request.name, [paths[index] for index in sampled_indices], request.preprocessing)


def select_set_names(entries: Sequence[str], members: Collection[str]) -> list[str]:
    """Return the set names of `members`, each of which is a set's name or its path among `entries`."""
    name_by_path = {Path(entry).absolute(): name for entry, name in assign_set_names(entries).items()}
    return [name_by_path.get(Path(member).expanduser().absolute(), member) for member in members]


def assign_set_names(entries: Sequence[str], reserved: Sequence[str] = ()) -> dict[str, str]:
    """Map each entry to a name that is unique and not in `reserved`: its stem, or its last path components.

    The prefix "test_" is removed from the stem of an image list.
    """
    paths = {entry: Path(entry) if Path(entry).is_dir() else Path(entry).with_suffix("") for entry in entries}
    names = {e: path.name.removeprefix("test_" * e.endswith(LIST_SUFFIX)) for e, path in paths.items()}
    for depth in range(2, 64):
        name_counts = Counter([*names.values(), *reserved, ID_SET, UNKNOWN_SET, POOLED, *MEANS])
        conflicting = [entry for entry, name in names.items() if name_counts[name] > 1]
        if not conflicting:
            return names
        names |= {entry: Path(*paths[entry].parts[-depth:]).as_posix() for entry in conflicting}
    raise OodlabError(f"These OOD sets would have the same name: {', '.join(conflicting)}. Rename one.")
