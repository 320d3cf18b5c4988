"""Class names and paths reach the run as typed."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from oodlab.cli.override_quoting import quote_override
from oodlab.errors import OodlabError
from oodlab.runs.sweep_records import begin_sweep


def parse_override(argument):
    return OverridesParser.create().parse_override(quote_override(argument))


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("data.unknown_classes=[1.10, 007,true,null,1e3,1_0]", ["1.10", "007", "true", "null", "1e3", "1_0"]),
        ("""model.classes=['a,b', "[c]",blé,men's shoe,d\\,e]""", ["a,b", "[c]", "blé", "men's shoe", "d,e"]),
        ("++model.classes=[]", []),
        ("model.classes=null", None),
        ("ood.test=[uniform,${seed}/a]", ["uniform", "${seed}/a"]),
        (r"data.group=(patient_\d{2,4})\.", r"(patient_\d{2,4})\."),
        ("data.path=2024.10", "2024.10"),
        ("data.path=archive (1)/[raw]/a=b", "archive (1)/[raw]/a=b"),
        (r"data.path=C:\photos\new", r"C:\photos\new"),
        ("data.path=a/${x}", "a/${x}"),
        ("weights='a/${x}'", "a/${x}"),
        (r"resume='a/\${x}'", "a/${x}"),
    ],
)
def test_value_is_parsed_as_typed(argument, expected):
    config = OmegaConf.create({"key": parse_override(argument).value()})
    assert OmegaConf.to_container(config, resolve=True)["key"] == expected
    assert quote_override(quote_override(argument)) == quote_override(argument)


def test_sweep_keeps_its_structure():
    assert list(parse_override("data.unknown_classes=[1.10],[a,true]").sweep_string_iterator()) == [
        "['1.10']",
        "[a,'true']",
    ]


@pytest.mark.parametrize("argument", ["-m", "seed=1", "hydra.run.dir=${now:%H}", "run=a/1,b/2", "run=choice(a,b)"])
def test_other_arguments_are_unchanged(argument):
    assert quote_override(argument) == argument


def test_sweep_stored_without_quotes_continues(tmp_path):
    begin_sweep(tmp_path, "train", ["data.unknown_classes=[3],[4]"], quote_override)
    begin_sweep(tmp_path, "train", [quote_override("data.unknown_classes=[3],[4]")], quote_override)
    with pytest.raises(OodlabError, match="unfinished sweep"):
        begin_sweep(tmp_path, "train", [quote_override("data.unknown_classes=[3],[5]")], quote_override)
