import csv
import io
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oodlab.data.io.label_table import LabeledFile, has_column, read_label_table
from oodlab.errors import OodlabError

ROWS = [("cats/a 1.jpg", "NA", "train"), ("Vögel/é.png", "007", "val"), ("b,c;d.jpg", "crème, brûlée", "test")]


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory):
    table_directory = tmp_path_factory.mktemp("table")
    for name in [*(row[0] for row in ROWS), "a.jpg", "b.jpg", "c.jpg"]:
        (table_directory / name).parent.mkdir(exist_ok=True)
        (table_directory / name).touch()
    return table_directory


def write_and_read_table(table_directory, content, name="labels.csv"):
    (table_directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_label_table(table_directory / name)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    header=st.sampled_from(
        [("path", "label", "split"), ("File Name", "CLASS", "Set"), ("image", "category", "subset")]
    ),
    order=st.permutations(range(4)),
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    preamble=st.sampled_from(["", "\ufeff", "sep=;\n", '\ufeffMy 5" photos, 2024\n\n']),
    blank_row=st.sampled_from([[], [""] * 4]),
    padding=st.sampled_from(["", " ", "\xa0"]),
    unicode_form=st.sampled_from(["NFC", "NFD"]),
    separator=st.sampled_from("/\\"),
)
def test_spreadsheet_variants_match_clean_table(
    table_directory, header, order, delimiter, newline, quoting, preamble, blank_row, padding, unicode_form, separator
):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=newline, quoting=quoting)
    for row in [header, *ROWS]:
        cells = [padding + cell.replace("/", separator) + padding for cell in (*row, "notes")]
        writer.writerows([[cells[column] for column in order], blank_row])
    files = write_and_read_table(table_directory, preamble + unicodedata.normalize(unicode_form, text.getvalue()))
    assert files == [LabeledFile(table_directory / name, label, split) for name, label, split in ROWS]


def test_paths_are_case_insensitive(table_directory):
    (file,) = write_and_read_table(table_directory, "path,label\nVÖGEL\\É.PNG,x")
    assert file.path.samefile(table_directory / "Vögel/é.png")


def test_labels_use_most_frequent_spelling(table_directory, capsys):
    assert [
        file.label for file in write_and_read_table(table_directory, "path,label\na.jpg,cat\nb.jpg,Cat\nc.jpg,Cat")
    ] == ["Cat"] * 3
    assert "'cat' as 'Cat'" in capsys.readouterr().err


def test_split_values_are_normalized(table_directory):
    files = write_and_read_table(table_directory, "path,label,split\na.jpg,x,Training\nb.jpg,x,VALID\nc.jpg,x,testing")
    assert [file.split for file in files] == ["train", "val", "test"]


def test_repeated_rows_are_deduplicated(table_directory):
    table = f'path,label\n"a.jpg" , "x" \npath,label\n{table_directory}/a.jpg,X\n./cats/../a.jpg,x'
    assert write_and_read_table(table_directory, table) == [LabeledFile(table_directory / "a.jpg", "x", None)]


def test_exact_headings_take_precedence(table_directory):
    assert write_and_read_table(table_directory, "image,path,category,label\n1,a.jpg,pet,cat") == [
        LabeledFile(table_directory / "a.jpg", "cat", None)
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "line 1: expected a header"),
        ("a.jpg,cat", "line 1: expected a header, found 'a.jpg,cat'"),
        ("path,label\n,\n", "lists no images"),
        ("Title\npath,class,category\na.jpg,x,y", "line 2: the label could be in the columns 'class' and 'category'"),
        ("Title\n\npath,label\n\ngone/a.jpg,x", "line 5: there is no file 'gone/a.jpg'"),
        ('path,label,notes\na.jpg,x,"two\nlines"\ncats,x', "line 4: there is no file 'cats'"),
        ("path,label\n,x", "line 2: there is no file ''"),
        ("path,label\na.jpg", "line 2: 'a.jpg' has no label"),
        ("path,label\na.jpg,x\nA.JPG,y", "line 3: 'A.JPG' is 'y', but 'x' on line 2"),
        ("path,label,split\na.jpg,x,train\na.jpg,x,test", "line 3: 'a.jpg' is 'test', but 'train' on line 2"),
        ("path,label,split\na.jpg,x,2", "line 2: '2' is not a split"),
        ("path,label,split\na.jpg,x,", "line 2: '' is not a split"),
        ("path,label\na.jpg,cat, tabby", "line 2: 'tabby' is beyond the last column"),
        ('path,label,notes\na.jpg,x,"open\nb.jpg,y,', "line 2: .* Check its quotes"),
        ("path,label\na.jpg,café".encode("cp1252"), "line 2: the byte 0xe9 .* 'CSV UTF-8'"),
        ("path,label\na.jpg,x".encode("utf-16"), "line 1: .* 'CSV UTF-8'"),
    ],
)
def test_errors_name_file_line_and_value(table_directory, table, message):
    with pytest.raises(OodlabError, match=f"labels.csv,? {message}"):
        write_and_read_table(table_directory, table)


def test_ambiguous_path_is_rejected(tmp_path):
    for name in ["ab.jpg", "AB.jpg"]:
        (tmp_path / name).touch()
    if (tmp_path / "Ab.jpg").exists():
        pytest.skip("this file system ignores letter case")
    assert len(write_and_read_table(tmp_path, "path,label\nab.jpg,x\nAB.jpg,y")) == 2
    with pytest.raises(OodlabError, match=r"'Ab\.jpg' could be 'AB\.jpg' or 'ab\.jpg'"):
        write_and_read_table(tmp_path, "path,label\nAb.jpg,x")


def test_workbook_and_missing_table_are_rejected(table_directory):
    with pytest.raises(OodlabError, match=r"is a workbook.*'CSV UTF-8'"):
        write_and_read_table(table_directory, b"PK\3\4", name="labels.XLSX")
    with pytest.raises(OodlabError, match="Cannot read"):
        read_label_table(table_directory / "gone.csv")


def test_group_column(table_directory):
    path = table_directory / "groups.csv"
    path.write_text("path,label,Patient ID\na.jpg,x,007\nb.jpg,x,7\nc.jpg,x,")
    assert [file.group for file in read_label_table(path, "patient id")] == ["007", "7", None]
    assert has_column(path, "patient id") and not has_column(path, "video")
    with pytest.raises(OodlabError, match=r"video is not a column\. The columns are path, label, Patient ID"):
        read_label_table(path, "video")


def read_splits(table_directory, headings, cells):
    rows = [f"{name}.jpg,x,{cell}" for name, cell in zip("abc", cells.split(), strict=True)]
    return [file.split for file in write_and_read_table(table_directory, "\n".join([f"path,label,{headings}", *rows]))]


@pytest.mark.parametrize("heading", ["split", "Usage", "phase", "fold", "mode", "split_name", "Data Set", "Teilmenge"])
def test_split_column_headings(table_directory, heading):
    assert read_splits(table_directory, heading, "train val test") == ["train", "val", "test"]


@pytest.mark.parametrize(
    ("headings", "cells", "expected"),
    [
        ("Usage", "Training PublicTest PrivateTest", ["train", "test", "test"]),
        ("split", "training_set eval test", ["train", "val", "test"]),
        ("split", "train dev Hold-out", ["train", "val", "test"]),
        ("split", "ｔｒａｉｎ val test", ["train", "val", "test"]),
        ("phase", "test test test", ["test"] * 3),
        ("is_valid", "False TRUE false", ["train", "val", "train"]),
        ("is_training_image", "1 0 1", ["train", "test", "train"]),
        ("is_val,is_test", "0,0 1,0 0,1", ["train", "val", "test"]),
        ("dataset,phase", "coco,train voc,val voc,test", ["train", "val", "test"]),
        ("set,phase", "train,training test,testing test,testing", ["train", "test", "test"]),
        ("mode", "RGB L RGB", [None] * 3),
        ("mode", "bus train car", [None] * 3),
        ("status", "valid valid valid", [None] * 3),
        ("fold", "0 1 2", [None] * 3),
    ],
)
def test_split_column_values(table_directory, headings, cells, expected):
    assert read_splits(table_directory, headings, cells) == expected


@pytest.mark.parametrize(
    ("headings", "cells", "message"),
    [
        ("phase", "train test tets", "line 4: 'tets' is not a split"),
        ("phase,usage", "train,test test,train test,test", "columns 'phase' and 'usage'"),
        ("is_valid", "1 1 0", "'is_valid' is true in most rows"),
        ("is_train,is_test", "1,0 1,1 0,1", "line 3: 'train.test' is not a split"),
    ],
)
def test_ambiguous_splits_are_rejected(table_directory, headings, cells, message):
    with pytest.raises(OodlabError, match=message):
        read_splits(table_directory, headings, cells)


def test_unlabeled_test_rows_are_skipped(table_directory):
    files = write_and_read_table(table_directory, "path,label,split\na.jpg,1.10,train\nb.jpg,,test\nc.jpg,1.1,val")
    assert [(file.path.name, file.label) for file in files] == [("a.jpg", "1.10"), ("c.jpg", "1.1")]


def resolve_ids(directory, file_names, table_name, rows):
    for name in file_names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    files = write_and_read_table(directory, "\n".join(["image_id,label", *rows.split()]), table_name)
    return " ".join(file.path.relative_to(directory).as_posix() for file in files)


@pytest.mark.parametrize(
    ("file_names", "table_name", "rows", "expected"),
    [
        ("i/007.png i/7.JPG i/7.json", "labels.csv", "i/007,x i/7,x", "i/007.png i/7.JPG"),
        ("1.2.png 1.png", "labels.csv", "1.2,x 1,x", "1.2.png 1.png"),
        ("part_1/a.png part_2/b.png", "labels.csv", "a,x b.png,x", "part_1/a.png part_2/b.png"),
        ("images/a.jpg masks/a.png", "labels.csv", "a,x", "images/a.jpg"),
        ("train_images/a.png test_images/a.png", "train.csv", "a,x", "train_images/a.png"),
        ("d/cat/1.png d/dog/1.png", "labels.csv", "1,dog 1,cat", "d/dog/1.png d/cat/1.png"),
        ("d/p/1.png d/q/1.png", "labels.csv", "q/1,x", "d/q/1.png"),
    ],
)
def test_ids_resolve_to_unique_file(tmp_path, file_names, table_name, rows, expected):
    assert resolve_ids(tmp_path, file_names, table_name, rows) == expected


@pytest.mark.parametrize(
    ("file_names", "table_name", "rows", "message"),
    [
        ("a.png a.jpg", "labels.csv", "a,x", "'a' could be .*a.jpg or .*a.png"),
        ("p/a.png q/a.png", "labels.csv", "a,x", "'a' could be"),
        ("a.png backup/b.png", "labels.csv", "a,x b,x", "line 3: there is no file 'b'"),
        ("train/a.png test/b.png", "train.csv", "a,x b,x", "line 3: there is no file 'b'"),
    ],
)
def test_ambiguous_or_missing_ids_are_rejected(tmp_path, file_names, table_name, rows, message):
    with pytest.raises(OodlabError, match=message):
        resolve_ids(tmp_path, file_names, table_name, rows)
