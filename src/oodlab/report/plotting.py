"""The shared figure style and subplot layout. pyplot is not used, so figures need no display and are not retained."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 3.5,
    "text.parse_math": False,  # set and class names may contain $
    "axes.formatter.useoffset": False,
}
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c564b", "#7f7f7f", "#9467bd")


@dataclass
class ReportFigure:
    """A rendered figure. `name` is its file stem and W&B key; `create_subplots` fills `png`."""

    name: str
    title: str
    caption: str = ""
    png: bytes = b""


def get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


@contextmanager
def create_subplots(
    figure: ReportFigure, count: int, size: tuple[float, float] = (3.3, 2.6), max_column_count: int = 3
) -> Iterator[list[Axes]]:
    """Yield `count` axes of `size` inches each. On exit, add a shared legend and render into `figure.png`."""
    with mpl.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        column_count = min(count, max_column_count)
        row_count = math.ceil(count / column_count)
        mpl_figure = Figure((size[0] * column_count, size[1] * row_count + 0.3), dpi=140, layout="constrained")
        axes = [mpl_figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
        yield axes
        _add_legend(mpl_figure, axes)
        FigureCanvasAgg(mpl_figure).print_png(buffer := io.BytesIO())  # savefig would draw it twice
        figure.png = buffer.getvalue()


def _add_legend(figure: Figure, axes: Sequence[Axes]) -> None:
    # Matplotlib omits a label that starts with an underscore, so lines are identified by gid.
    lines = {gid: line for panel in axes for line in panel.lines if (gid := line.get_gid())}
    if lines:
        column_count = min(len(lines), int(figure.get_figwidth() / 1.6))
        figure.legend(lines.values(), [f" {name}" for name in lines], loc="outside lower center", ncols=column_count)
