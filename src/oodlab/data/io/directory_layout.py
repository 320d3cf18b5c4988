"""Infers which directories of a data set are classes, which are splits, and which only wrap the others."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from oodlab.data.class_names import format_name_list
from oodlab.data.io.directory_tree import (
    ImageDirectory,
    collect_class_names,
    collect_names,
    have_common_classes,
    is_batch_name,
    list_classes,
    scan_directory,
)
from oodlab.data.io.label_table import LabeledFile, is_label_table
from oodlab.data.io.split_names import (
    is_annotation_name,
    is_generic_word,
    parse_split_name,
    resolve_split,
)
from oodlab.data.io.text import normalize_name
from oodlab.errors import OodlabError

log = logging.getLogger(__name__)

_LEGACY_SPLIT_NAME = re.compile("train(ing)?|val(id|idation|idate)?|dev|test(ing)?", re.I)
type SplitKinds = dict[ImageDirectory, str]


def read_image_directory(path: Path, layout: str | None = "auto") -> list[LabeledFile]:
    """Return the labeled images under `path`. A directory without class subdirectories is one class.

    `layout` says what the subdirectories of `path` are: "classes", "splits", or "auto" to infer it. An ambiguous
    layout raises OodlabError. None is the rule of version 0.2.0, for the runs that it stored.
    """
    root = scan_directory(path)
    if not (image_count := root.count_files()):
        raise OodlabError(f"{path} contains no images.")
    if layout is None:
        has_splits = any(child.children and _LEGACY_SPLIT_NAME.fullmatch(child.name) for child in root.children)
        layout = "splits" if has_splits else "classes"
    files = _label_classes(root.children or [root]) if layout == "classes" else _read_level(root, layout == "splits")
    if layout == "auto" and len({file.label for file in files}) == 1:
        for table in filter(is_label_table, sorted(path.glob("*.[cCtT][sS][vV]"))):
            raise OodlabError(
                f"{path} has no class subdirectories, but has a label table. Set data.path={table} to use it, "
                f"or data.layout={'splits' if files[0].split else 'classes'} to read the images as one class."
            )
    if len(files) < image_count:
        unused = set(root.iterate_files(include_annotations=True)).difference(file.path for file in files)
        names = sorted({str(directory) for directory in {file.parent for file in unused}})
        log.info(f"Not used, having no class or split: {len(unused):,} images in {format_name_list(names)}")
    return files


def _read_level(root: ImageDirectory, has_splits: bool = False) -> list[LabeledFile]:
    children = root.children
    splits = _find_split_directories(children)
    others = [child for child in children if child not in splits]
    if len(children) == 1 and len(root.files) <= children[0].count_files() and _has_splits(children[0]):
        return _read_level(children[0], has_splits)
    if has_splits:
        if not splits:  # the names identify no split, so the images are split at random
            return _read_splits(root, dict.fromkeys(children, ""), [])
        return _read_splits(root, splits, others)
    if not children or (len(children) == 1 and len(root.files) > children[0].count_files()):
        if any(not child.is_auxiliary for child in children) and not list_classes(children[0]):
            raise OodlabError(
                f"Most images of {root.path} are outside its only subdirectory, {children[0].name}. Move them into "
                "a class subdirectory, or set data.layout=classes to leave them out."
            )
        if not children or children[0].is_auxiliary:
            return [LabeledFile(file, root.name, None) for file in root.files]
    parents = [child for child in children if _has_splits(child)]
    if parents and (not splits or (len(parents) == len(children) and _are_classes_of_splits(children))):
        return _read_nested_splits(root, parents)
    if splits and (not others or _confirm_splits(root, splits, others)):
        return _read_splits(root, splits, others)
    return _read_classes(root)


def _find_split_directories(directories: Sequence[ImageDirectory]) -> SplitKinds:
    """Return the directories that are named like splits. A qualified name needs a counterpart of another kind."""
    names = {directory: name for directory in directories if (name := parse_split_name(directory.name))}
    splits = {directory: name.kind for directory, name in names.items() if not name.qualifier}
    unqualified_kinds = set(splits.values())
    kinds_by_qualifier = defaultdict(set)
    for name in names.values():
        kinds_by_qualifier[name.qualifier].add(name.kind)
    for directory, name in names.items():
        if name.kind not in unqualified_kinds and not is_annotation_name(directory.name):
            other_kinds = (other for other in names if names[other].kind != name.kind)
            if len(kinds_by_qualifier[name.qualifier]) > 1 or have_common_classes([directory], other_kinds):
                splits[directory] = name.kind
    return splits


def _has_splits(directory: ImageDirectory) -> bool:
    while len(directory.children) == 1:
        directory = directory.children[0]
    return len(set(_find_split_directories(directory.children).values())) > 1


def _are_classes_of_splits(directories: Sequence[ImageDirectory]) -> bool:
    """Return whether the layout is CLASS/SPLIT, given split names on both levels. A tie is read as SPLIT/CLASS."""
    inner_names = collect_class_names(directories)
    if not all(map(parse_split_name, inner_names)):
        return False
    are_all_splits = len(_find_split_directories(directories)) == len(directories)
    if are_all_splits and not any(_is_ordinary_word(directory.name) for directory in directories):
        return False
    return not (are_all_splits and all(map(_is_ordinary_word, inner_names)))


def _confirm_splits(root: ImageDirectory, splits: SplitKinds, others: Sequence[ImageDirectory]) -> bool:
    """Return whether `splits` are splits, or classes like their siblings `others`. Raise if that is ambiguous."""
    first, kinds = next(iter(splits)), set(splits.values())
    classes = collect_class_names(splits)
    siblings = [other for other in others if not other.is_auxiliary]
    if classes:
        if len(kinds) > 1 or not siblings or classes & collect_names(others):
            return True
        if len(siblings) > 1 and _is_ordinary_word(first.name) and not have_common_classes(splits, siblings):
            return False
    elif len(splits) == 1 and _is_ordinary_word(first.name):
        has_labeled_sibling = len(siblings) == 1 and list_classes(siblings[0])
        if has_labeled_sibling and kinds != {"train"} and siblings[0].is_container:
            return True
        if kinds != {"test"} or not (has_labeled_sibling or _has_distinct_file_names(first, others)):
            return False
    else:
        is_one_class = len(kinds) > 1 and all(is_annotation_name(other.name) for other in others)
        if is_one_class or ("train" not in kinds and all(map(_is_explicit_split, splits))):
            return True
    raise OodlabError(
        f"Cannot tell whether {_format_names(splits)} in {root.path} are splits, or classes like "
        f"{_format_names(others)}. Set data.layout=splits or data.layout=classes."
    )


def _is_ordinary_word(name: str) -> bool:
    return bool(re.fullmatch(r"train(ing)?|val(id|idation)?|dev|test(ing)?|eval(uation)?|pred(iction)?", name, re.I))


def _is_explicit_split(directory: ImageDirectory) -> bool:
    """Return whether no class would have this name, as for "test_set", "val2017" and "unlabeled"."""
    name = directory.name.casefold()
    return bool(re.search(r"unlabel|\d{4}|set$", name)) or any(map(is_generic_word, re.split(r"[\W_]", name)))


def _has_distinct_file_names(directory: ImageDirectory, classes: Sequence[ImageDirectory]) -> bool:
    """Return whether all `classes` name their files by one pattern, such as CLASS.123.jpg, and `directory` does not."""

    def collect_patterns(source: ImageDirectory) -> set[str]:
        stems = (file.stem.casefold().replace(source.name.casefold(), "*") for file in source.iterate_files())
        return {re.sub(r"\d+", "0", stem) for stem in stems}

    patterns = set().union(*map(collect_patterns, classes))
    return len(classes) > 1 and len(patterns) == 1 and patterns.isdisjoint(collect_patterns(directory))


def _read_splits(root: ImageDirectory, kinds: SplitKinds, others: Sequence[ImageDirectory]) -> list[LabeledFile]:
    """Read SPLIT/CLASS/IMAGE. A split without class directories is used only if no split has any."""
    splits = {d: resolve_split(kind, kinds.values()) or None for d, kind in kinds.items() if kind != "unlabeled"}
    known_names = collect_class_names(splits)
    classes = {directory: list_classes(directory, known_names, is_split=True) for directory in splits}
    files = [file for directory, split in splits.items() for file in _label_classes(classes[directory], split)]
    if others and "train" not in splits.values():
        if not files:  # class directories beside unlabeled images
            return _read_level(ImageDirectory(root.path, [], list(others)))
        if known_names & collect_names(others):
            files += _label_classes([other for other in others if not other.is_auxiliary], "train")
        elif len(candidates := [d for d in others if not d.is_auxiliary and have_common_classes([d], splits)]) == 1:
            files += _label_classes(list_classes(candidates[0], known_names), "train")
    if not files:
        qualifiers = {d: name.qualifier if (name := parse_split_name(d.name)) else "" for d in splits}
        labels = qualifiers if len(set(qualifiers.values())) > 1 else {}  # cat_train, cat_test, dog_train, ...
        files = [LabeledFile(f, labels.get(d) or root.name, s) for d, s in splits.items() for f in d.iterate_files()]
    if not files:
        return _read_classes(root)
    train_labels = {file.label for file in files if file.split == "train"}
    spellings = {normalize_name(label): label for label in sorted(train_labels)}  # val/Cat is train/cat
    renamed = {label: spellings.get(normalize_name(label), label) for label in {f.label for f in files} - train_labels}
    return [file._replace(label=renamed[file.label]) if file.label in renamed else file for file in files]


def _read_nested_splits(root: ImageDirectory, parents: Sequence[ImageDirectory]) -> list[LabeledFile]:
    """Read WRAPPER/SPLIT/CLASS/IMAGE or CLASS/SPLIT/IMAGE. `parents` are the children of `root` that contain splits."""
    files = {parent: _read_level(parent) for parent in parents}
    label_sets = [{file.label for file in parent_files} for parent_files in files.values()]
    has_classes = any(len(labels) > 1 and not all(map(is_batch_name, labels)) for labels in label_sets)
    others = [child for child in root.children if child not in parents and not child.is_auxiliary]
    if len(parents) == 1 and (has_classes or not others):
        return files[parents[0]]
    if has_classes:
        raise OodlabError(
            f"{_format_names(parents)} in {root.path} each contain splits with classes. Set data.path to one of "
            "them, or set data.layout=classes to read each as one class."
        )
    labeled_files = [file._replace(label=parent.name) for parent in parents for file in files[parent]]
    return labeled_files + _label_classes(others, "train")


def _read_classes(root: ImageDirectory) -> list[LabeledFile]:
    """Read CLASS/IMAGE, below any wrapping levels."""
    children = root.children
    main = [child for child in children if not child.is_auxiliary]
    if len(main) == 1 and list_classes(main[0]) and (len(children) == 1 or main[0].is_container):
        return _read_level(main[0])
    names = collect_names(children)
    nested = {child: classes for child in children if len(classes := collect_class_names([child])) > 1}
    children = [child for child in children if len(nested.get(child, set()) & names) < 2]  # drops a nested copy
    nested = {child: nested[child] for child in children if child in nested}
    shared_names = set.intersection(*nested.values()) if len(nested) > 1 else set()
    is_repeated = len(nested) >= len(main) and 2 * len(shared_names) > len(set().union(*nested.values()))
    if is_repeated and all(child.is_batch for child in nested):
        return _read_splits(root, dict.fromkeys(nested, ""), [])
    if is_repeated or any(child.is_container or len(main) == 1 for child in nested):
        raise OodlabError(
            f"Cannot tell whether the classes of {root.path} are {_format_names(children)} (set data.layout=classes) "
            f"or their subdirectories, such as {min(next(iter(nested.values())))} (set data.layout=splits)."
        )
    return _label_classes(children or root.children)


def _label_classes(classes: Iterable[ImageDirectory], split: str | None = None) -> list[LabeledFile]:
    names = {directory: directory.name for directory in classes}
    return [LabeledFile(file, name, split) for directory, name in names.items() for file in directory.iterate_files()]


def _format_names(directories: Iterable[ImageDirectory]) -> str:
    return format_name_list([directory.name for directory in directories])
