"""Writes a `PaperTable` as LaTeX, Markdown and CSV."""

from collections.abc import Sequence
from itertools import batched, groupby
from operator import itemgetter

import pandas as pd

from oodlab.report.markup import (
    MAX_LATEX_ROW_COUNT,
    escape_latex,
    escape_markdown,
    format_latex_float,
    format_latex_row,
    format_markdown_rows,
)
from oodlab.report.paper_table import BEST, Column, Method, PaperTable, format_heading
from oodlab.report.run_comparison import format_estimate
from oodlab.report.tables import UNDEFINED

MAX_LATEX_COLUMN_COUNT = 7  # of values. Further columns continue in a block below


def build_paper_csv(table: PaperTable) -> pd.DataFrame:
    """Return one row per method, with the columns SET/METRIC/{mean,std,p_value,verdict}."""
    rows = [
        {"test": table.test, "recipe": method[0], "detector": method[1], "seeds": seed_count}
        | {
            "/".join([*column, name]): value
            for column in table.columns
            if (cell := table.cells.get((method, column)))
            for name, value in cell._asdict().items()
        }
        for method, seed_count in table.seed_counts.items()
    ]
    return pd.DataFrame(rows)


def format_paper_markdown(table: PaperTable) -> str:
    def format_cell(method: Method, column: Column) -> str:
        if not (cell := table.cells.get((method, column))):
            return UNDEFINED
        text = format_estimate(cell.mean, cell.std)
        return f"**{text}**" if cell.verdict == BEST else text + table.get_symbol(cell)

    headings = [escape_markdown(f"{name} {format_heading(metric)}") for name, metric in table.columns]
    rows = (
        [*map(escape_markdown, method), str(count), *(format_cell(method, column) for column in table.columns)]
        for method, count in table.seed_counts.items()
    )
    return (
        f"{escape_markdown(table.caption)}\n\n{format_markdown_rows(['Recipe', 'Detector', 'Seeds', *headings], rows)}"
    )


def format_paper_latex(table: PaperTable) -> str:
    """Blocks of columns are stacked, and continue in a further float if they exceed a page."""
    blocks = _split_columns(table.sections)
    width = max(map(len, blocks))
    pages: list[list[str]] = [[]]
    for columns in blocks:
        # A recipe's heading takes a row too.
        is_short = len(table.seed_counts) + len({recipe for recipe, _ in table.seed_counts}) <= MAX_LATEX_ROW_COUNT
        for methods in batched(table.seed_counts, MAX_LATEX_ROW_COUNT // (1 if is_short else 2), strict=False):
            lines = [*_format_header(columns), *_format_body(table, methods, columns, width)]
            if pages[-1] and sum(line.endswith("\\\\") for line in (*pages[-1], *lines)) > MAX_LATEX_ROW_COUNT:
                pages.append([])
            pages[-1] += [r"\midrule\addlinespace"] * bool(pages[-1]) + lines
    captions = [table.caption, *[f"OOD detection on {table.test}, continued."] * (len(pages) - 1)]
    return "\n".join(
        format_latex_float(caption, "l" + "c" * width, lines) for caption, lines in zip(captions, pages, strict=True)
    )


def _split_columns(sections: list[list[Column]]) -> list[list[Column]]:
    """A set's metrics stay in one block, and so does a section that fits in one."""
    blocks: list[list[Column]] = [[]]
    for section in sections:
        groups = [list(columns) for _, columns in groupby(section, itemgetter(0))]
        for columns in [section] if len(section) <= MAX_LATEX_COLUMN_COUNT else groups:
            if blocks[-1] and len(blocks[-1]) + len(columns) > MAX_LATEX_COLUMN_COUNT:
                blocks.append([])
            blocks[-1] += columns
    return blocks


def _format_header(columns: Sequence[Column]) -> list[str]:
    names, rules, start = [], [], 2
    for name, members in groupby(columns, itemgetter(0)):
        span = len(list(members))
        names.append(rf"\multicolumn{{{span}}}{{c}}{{{escape_latex(name)}}}")
        rules.append(rf"\cmidrule(lr){{{start}-{start + span - 1}}}")
        start += span
    headings = [escape_latex(format_heading(metric)) for _, metric in columns]
    return [format_latex_row(["", *names]), "".join(rules), format_latex_row(["Method", *headings])]


def _format_body(table: PaperTable, methods: Sequence[Method], columns: Sequence[Column], width: int) -> list[str]:
    lines, has_equal_counts = [], len(set(table.seed_counts.values())) == 1
    padding = [""] * (width - len(columns))  # TeX gives a column that only \multicolumn covers a negative width
    for recipe, members in groupby(methods, itemgetter(0)):
        lines += [
            r"\midrule",
            format_latex_row([rf"\multicolumn{{{width + 1}}}{{l}}{{\textit{{{escape_latex(recipe)}}}}}"]),
        ]
        for method in members:
            label = method[1] if has_equal_counts else f"{method[1]} (n={table.seed_counts[method]})"
            cells = (_format_latex_cell(table, method, column) for column in columns)
            lines.append(format_latex_row([escape_latex(label), *cells, *padding]))
    return lines


def _format_latex_cell(table: PaperTable, method: Method, column: Column) -> str:
    if not (cell := table.cells.get((method, column))):
        return UNDEFINED
    mean = rf"\textbf{{{cell.mean:.2f}}}" if cell.verdict == BEST else f"{cell.mean:.2f}"
    std = "" if pd.isna(cell.std) else rf"{{\scriptsize$\,\pm\,${cell.std:.2f}}}"
    symbol = table.get_symbol(cell)
    return mean + std + (rf"\rlap{{\textsuperscript{{{escape_latex(symbol)}}}}}" if symbol else "")
