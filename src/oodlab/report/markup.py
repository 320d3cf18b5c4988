"""Writes tables as Markdown and LaTeX, in which users' names stay text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import batched

import pandas as pd

MAX_LATEX_ROW_COUNT = 36  # a float cannot break across pages
LATEX_PREAMBLE_NOTE = "% Requires \\usepackage{booktabs,graphicx}\n"
LATEX_CHARACTERS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}  # an argument of a preceding \\, or part of a ligature
    | {character: f"${character}$" for character in "<>|"}
    | {character: character for character in "ßøØæÆœŒłŁ…"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r"\texttt{\char34}"}
    | {"±": r"$\pm$", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "†": r"\dag{}", "‡": r"\ddag{}"}
)
ACCENTED_LETTER_PATTERN = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")


def escape_latex(text: str) -> str:
    """A character that pdfLaTeX's default fonts lack is written as its code point, so that the table compiles."""

    def escape_character(character: str) -> str:
        is_accented = character < "\u0180" and ACCENTED_LETTER_PATTERN.fullmatch(
            unicodedata.normalize("NFD", character)
        )
        is_supported = " " <= character <= "~" or is_accented
        return LATEX_CHARACTERS.get(character, character if is_supported else f"U+{ord(character):04X}")

    escaped = "".join(map(escape_character, unicodedata.normalize("NFC", " ".join(text.split()))))
    return re.sub(r"-(?=-)", "-{}", escaped)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]&$~])", r"\\\1", " ".join(text.split()))


def format_markdown_rows(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells must be escaped already."""
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def format_latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def format_latex_float(caption: str, alignment: str, lines: Sequence[str]) -> str:
    """Return a `table` of the escaped `lines`, which is scaled down if it is wider than the text."""
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{escape_latex(caption)}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *lines,
            r"\bottomrule",
            r"\end{tabular}}",
            "\\end{table}\n",
        ]
    )


def format_markdown(caption: str, table: pd.DataFrame) -> str:
    header, *rows = (list(map(escape_markdown, cells)) for cells in (table.columns, *table.to_numpy()))
    return f"## {escape_markdown(caption)}\n\n{format_markdown_rows(header, rows)}"


def format_latex(caption: str, table: pd.DataFrame) -> str:
    header, *rows = (format_latex_row(map(escape_latex, cells)) for cells in (table.columns, *table.to_numpy()))
    return "\n".join(
        format_latex_float(caption, "l" * len(table.columns), [header, r"\midrule", *page])
        for page in batched(rows, MAX_LATEX_ROW_COUNT, strict=False)
    )
