"""Recognizes the usual names of data splits in directory names, column headings and table cells."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

_GENERIC_WORD = r"data|datasets?|sets?|splits?|images?|imgs?|photos?|pics|files|dir|folder|samples|public|private|final"
_SPLIT_WORD = re.compile(
    rf"(?:{_GENERIC_WORD})?(?:(?P<train>train(?:ing|val)?|trn)|(?P<val>val(?:id(?:ation|ate|ating)?)?|dev(?:el)?)"
    r"|(?P<test>test(?:ing)?|tst)|(?P<holdout>eval(?:uation)?|holdout|heldout)"
    rf"|(?P<unlabeled>unlabell?ed|pred(?:ict(?:ion)?)?|inference))(?:{_GENERIC_WORD})?"
)
_ANNOTATION_NAME = re.compile(
    r"(^|[\W_])(masks|annotations?|labels|segmentations?|ground[\W_]?truth|gt|thumb(nail)?s)($|[\W_\d])", re.I
)


class SplitName(NamedTuple):
    """A name that contains a split word.

    Attributes:
        kind: "train", "val", "test", "holdout" (see `resolve_split`) or "unlabeled".
        qualifier: The words that are neither the split word, generic nor numbers: "seg" in "seg_train", but also
            "bullet" in "bullet_train". A qualified name denotes a split only in a context that confirms it.
    """

    kind: str
    qualifier: str


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> SplitName | None:
    """Return None unless `name` denotes exactly one kind of split. "train_val" counts as "train"."""
    name = unicodedata.normalize("NFKC", name)
    for text in (name, re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)):  # the second form splits camel case
        words = re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[\W_]out", r"\1out", text.casefold()))
        kinds = {str(match.lastgroup) for word in words if (match := _SPLIT_WORD.fullmatch(word))}
        if len(kinds) == 1 or kinds == {"train", "val"}:
            qualifiers = [word for word in words if not (_SPLIT_WORD.fullmatch(word) or is_generic_word(word))]
            return SplitName(min(kinds), " ".join(qualifiers))
    return None


def get_split_kind(name: str) -> str | None:
    """Return the kind of an unqualified split name, such as "training_set" or "val2017"."""
    parsed = parse_split_name(name)
    return parsed.kind if parsed and not parsed.qualifier else None


def resolve_split(kind: str, all_kinds: Collection[str | None]) -> str:
    """Map "holdout" to "val" if `all_kinds` has a test split and no validation split, and otherwise to "test"."""
    if kind != "holdout":
        return kind
    return "val" if "test" in all_kinds and "val" not in all_kinds else "test"


def is_generic_word(word: str) -> bool:
    return bool(re.fullmatch(_GENERIC_WORD, word))


def is_annotation_name(name: str) -> bool:
    """Return whether a directory of this name holds images derived from others, as "train_masks" does."""
    return bool(_ANNOTATION_NAME.search(name))
