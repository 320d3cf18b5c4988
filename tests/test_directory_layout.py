"""Inference of classes and splits from directory names. The image files are empty, since none is decoded."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from oodlab.data.io.directory_layout import read_image_directory
from oodlab.data.user_images import open_user_dataset
from oodlab.errors import OodlabError

TWO_SPLITS = "train:cat train:dog test:cat test:dog"


def create_files(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def expand_braces(pattern):
    if "{" not in pattern:
        return [pattern]
    prefix, remainder = pattern.split("{", 1)
    options, suffix = remainder.split("}", 1)
    return [path for option in options.split(",") for path in expand_braces(prefix + option + suffix)]


def read_layout(tmp_path, patterns, layout="auto"):
    """Create one image in each directory of `patterns`, and count the images of each SPLIT:CLASS."""
    paths = [path for pattern in patterns.split() for path in expand_braces(pattern)]
    create_files(
        tmp_path / "root", [path if Path(path).suffix in (".png", ".jpg") else f"{path}/0.png" for path in paths]
    )
    files = read_image_directory(tmp_path / "root", layout)
    return Counter(f"{file.split}:{file.label}" if file.split else file.label for file in files)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("{training_set,test_set}/{cat,dog}", TWO_SPLITS),
        ("{TRAIN,Testing-Data}/{cat,dog} docs", TWO_SPLITS),
        ("seg_train/seg_train/{cat,dog} seg_test/seg_test/{cat,dog} seg_pred/seg_pred", TWO_SPLITS),
        ("{PetsTrain,PetsEval}/images/{cat,dog}", TWO_SPLITS),
        ("archive/pets/{train,test}/{cat,dog} samples cover.png", TWO_SPLITS),
        ("{train,test}/{cat,dog} pets/{train,test}/{cat,dog}", TWO_SPLITS),
        ("{train,test,train_masks,test_corrupted}/{cat,dog}", TWO_SPLITS),
        ("{cat,dog}/{train,test}", TWO_SPLITS),
        ("{cat,dog}_{train,test}", TWO_SPLITS),
        ("{cat,dog} test/{cat,dog}", TWO_SPLITS),
        ("train/{cat,dog} test/{Cat,DOG}", TWO_SPLITS),
        ("{train2017,val2017}/{cat,dog} test2017", "train:cat train:dog val:cat val:dog"),
        ("train/{cat,dog} test/unknown", "train:cat train:dog"),
        ("train/{cat,dog}/images val/images", "train:cat train:dog"),
        ("train/{cat,dog} valid/cat/{a,b}", "train:cat train:dog val:cat val:cat"),
        ("{training,validation,evaluation}/cat", "train:cat val:cat test:cat"),
        ("{train,eval,test}/cat", "train:cat val:cat test:cat"),
        ("train/good test/{good,bent} ground_truth/bent", "train:good test:good test:bent"),
        ("pets/pets/{cat,dog}", "cat dog"),
        ("{images,segmentations}/{cat,dog}", "cat dog"),
        ("{cat,dog}/{images,masks}", "cat dog"),
        ("{cat,dog} pets/{cat,dog}", "cat dog"),
        ("{part_1,part_2}/{cat,dog}", "cat cat dog dog"),
        ("{cat,dog}/{2023,2024}", "cat cat dog dog"),
        ("cat/{tabby,siamese} dog/{pug,husky}", "cat cat dog dog"),
        ("{cat,dog,test_images}", "cat dog"),
        ("{cat,dog,unlabeled}", "cat dog"),
        ("images/{cat,dog} test", "cat dog"),
        ("{bus,train}", "bus train"),
        ("{control,test}", "control test"),
        ("{valid,invalid}", "valid invalid"),
        ("{bullet_train,test_tube,cat}", "bullet_train test_tube cat"),
        ("{bus,car} train/{steam,diesel}", "bus car train train"),
        ("{bus,train}/{batch1,batch2}", "bus bus train train"),
        ("{train,test}/{train,test}", "train:train train:test test:train test:test"),
        ("{bus,train}/{train,test}", "train:bus train:train test:bus test:train"),
        ("{1.1,1.10,007,true}", "1.1 1.10 007 true"),
        ("{a,b}.png", "root root"),
        ("{a,b}.png thumbnails", "root root"),
        ("{train,val,test}", "train:root val:root test:root"),
        ("{train,test}/images train/masks", "train:root test:root"),
        ("good", "good"),
    ],
)
def test_layout_is_inferred(tmp_path, patterns, expected):
    assert read_layout(tmp_path, patterns) == Counter(expected.split())


@pytest.mark.parametrize(
    ("patterns", "as_classes", "as_splits"),
    [
        ("{a,b}/{cat,dog}", "a a b b", "cat cat dog dog"),
        ("{learn,test}/{cat,dog}", "learn learn test test", TWO_SPLITS),
        ("train/{cat,dog} bus", "train train bus", "train:cat train:dog"),
        ("{cat,dog,val,test}", "cat dog val test", "cat dog"),
        ("cat/cat.1.jpg dog/dog.1.jpg test/1.jpg", "cat dog test", "cat dog"),
        ("{train,test,bus}", "train test bus", "train:root test:root"),
    ],
)
def test_ambiguous_layout_requires_setting(tmp_path, patterns, as_classes, as_splits):
    with pytest.raises(OodlabError, match=r"data\.layout=classes"):
        read_layout(tmp_path, patterns)
    assert read_layout(tmp_path, patterns, "classes") == Counter(as_classes.split())
    assert read_layout(tmp_path, patterns, "splits") == Counter(as_splits.split())


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("{a,b}/{train,test}/{cat,dog}", "a, b in .* each contain splits with classes"),
        ("{a,b}.png old", "outside its only subdirectory, old"),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, patterns, message):
    with pytest.raises(OodlabError, match=message):
        read_layout(tmp_path, patterns)


def test_stored_runs_keep_their_layout(tmp_path):
    assert read_layout(tmp_path / "1", "{cat,dog}/{front,side}", None) == {"cat": 2, "dog": 2}
    assert read_layout(tmp_path / "2", "{train,test}/{cat,dog} other", None) == Counter(TWO_SPLITS.split())


def test_label_table_is_not_ignored_for_one_class(tmp_path):
    create_files(tmp_path, ["train/1.png", "test/2.png"])
    (tmp_path / "train.csv").write_text("id,label\n1,cat")
    with pytest.raises(OodlabError, match=r"Set data\.path=.*train\.csv"):
        read_image_directory(tmp_path)


def test_classes_and_unused_images_are_logged(tmp_path, capsys):
    create_files(tmp_path, ["train/cat/1.png", "train/cat/2.png", "train/dog/1.png", "test/1.png"])
    assert open_user_dataset(tmp_path, 0, [], False).classes == ["cat", "dog"]
    output = capsys.readouterr().err
    assert "Classes (2): cat (2), dog (1)" in output and f"1 images in {tmp_path / 'test'}" in output


@st.composite
def generate_layouts(draw):
    """Return {relative path: (split, class)} for a randomly named and nested data set. None marks unlabeled files."""
    names = ["cat", "Golden Retriever", "train", "test", "valid", "bullet_train", "1.10", "007", "unknown", "n0144"]
    classes = draw(st.lists(st.sampled_from(names), min_size=2, max_size=4, unique=True))
    splits = draw(st.sampled_from([[None], ["train", "val"], ["train", "test"], ["train", "val", "test"]]))
    if set(classes) <= {"train", "test", "valid", "bullet_train"}:  # no name would tell the classes from splits
        classes.append("dog")
    words = {"train": ["train", "training"], "val": ["val", "valid", "validation", "dev"], "test": ["test", "testing"]}
    template = draw(st.sampled_from(["{}", "{}_set", "seg_{}", "{}2017", "{} images", "Pets-{}-v2"]))
    change_case = draw(st.sampled_from([str, str.upper, str.title]))
    wrapper = draw(st.sampled_from(["", "data/", "pets/pets/", "archive (1)/images/"]))
    nesting = draw(st.sampled_from(["{0}/{1}", "{0}/{0}/{1}", "{0}/images/{1}", "{1}/{0}"]))
    suffixes = draw(st.sampled_from([[""], ["/images"], ["/batch_1", "/batch_2"], ["/2024-01-05"]]))
    files = {}
    for split in splits:
        name = split and change_case(template.format(draw(st.sampled_from(words[split]))))
        for label in classes:
            directory = wrapper + (nesting.format(name, label) if split else label)
            files |= {f"{directory}{suffix}/{index}.png": (split, label) for suffix in suffixes for index in range(2)}
    if splits == ["train", "val"] and nesting.startswith("{0}") and draw(st.booleans()):
        files[f"{wrapper}{change_case(template.format('test'))}/0.png"] = None
    if draw(st.booleans()):
        files["cover.png"] = None
    return files


@settings(max_examples=200)
@given(files=generate_layouts())
def test_generated_layout_matches_clean_layout_or_is_rejected(tmp_path_factory, files):
    create_files(root := tmp_path_factory.mktemp("layout"), files)
    try:
        actual = {f.path.relative_to(root).as_posix(): (f.split, f.label) for f in read_image_directory(root)}
    except OodlabError as error:
        event("rejected")
        assert "data.layout=" in str(error)
        # Only a class that is named like a split makes these layouts ambiguous.
        assert {"train", "test", "valid"} & {value[1] for value in files.values() if value}
    else:
        assert actual == {path: value for path, value in files.items() if value}
