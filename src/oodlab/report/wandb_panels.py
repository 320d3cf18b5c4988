"""The W&B media of a run (table, figures, galleries), and a dashboard that displays them."""

import io
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import pandas as pd
import wandb
from PIL import Image

from oodlab.data.suite import POOLED
from oodlab.errors import OodlabError, summarize_error
from oodlab.report.html_page import Page


def build_wandb_media(page: Page, results: pd.DataFrame) -> dict[str, Any]:
    def build_image(png: bytes, caption: str) -> wandb.Image:
        return wandb.Image(Image.open(io.BytesIO(png)), caption=caption)

    galleries = defaultdict(list)
    for gallery in chain.from_iterable(section.galleries for section in page.sections):
        for thumbnail in gallery.thumbnails:
            galleries[f"galleries/{gallery.name}"].append(build_image(thumbnail.png, thumbnail.caption))
    figures = {
        f"figures/{figure.name}": build_image(figure.png, figure.title)
        for section in page.sections
        for figure in section.figures
    }
    return {"results": wandb.Table(dataframe=results)} | figures | galleries


def build_dashboard(entity: str, project: str, detectors: Sequence[str]) -> Any:
    import wandb_workspaces.reports.v2 as wr
    import wandb_workspaces.workspaces as ws

    def build_bar_plot(title: str, key: str) -> Any:
        return wr.BarPlot(title=title, metrics=[wr.SummaryMetric(key.format(name)) for name in detectors])

    def build_line_plot(name: str) -> Any:
        return wr.LinePlot(title=name, x="trainer/global_step", y=[name])

    temperature, epsilon = (wr.Config(f"detectors.odin.{name}") for name in ("temperature", "epsilon"))
    fpr95 = wr.SummaryMetric(f"ood/odin/{POOLED}/fpr95")
    columns = [
        wr.ParallelCoordinatesPlotColumn(metric=key, log=key is temperature) for key in (temperature, epsilon, fpr95)
    ]
    panels: dict[str, list[Any]] = {
        "Results": [
            build_bar_plot("OOD AUROC, all sets pooled", f"ood/{{}}/{POOLED}/auroc"),
            build_bar_plot("FPR95, all sets pooled", f"ood/{{}}/{POOLED}/fpr95"),
            build_bar_plot("Misclassification AUROC", "misclassification/{}/id/auroc"),
            wr.WeavePanelSummaryTable(table_name="results"),
        ],
        "Sweep of T and ε": [
            wr.ParallelCoordinatesPlot(columns=columns),
            wr.ScatterPlot(title="FPR95 by T and ε", x=temperature, y=epsilon, z=fpr95, log_x=True),
        ],
        "Curves": [
            wr.MediaBrowser(media_keys=[f"figures/{name}"])
            for name in ("roc", "precision_recall", "risk_coverage", "scores")
        ],
        "Images": [wr.MediaBrowser(media_keys=[f"galleries/{name}"]) for name in ("mistakes", "slipped_through")],
        "Training": [build_line_plot(f"classifier/{name}") for name in ("loss", "validation_accuracy", "lr")],
    }
    sections = [ws.Section(name=name, panels=section_panels, is_open=True) for name, section_panels in panels.items()]
    return ws.Workspace(entity=entity, project=project, name="oodlab", sections=sections)


def save_dashboard(entity: str, project: str, detectors: Sequence[str]) -> str:
    workspace = build_dashboard(entity, project, detectors)
    try:
        return workspace.save().url
    except Exception as error:  # the client raises many unrelated types for a failed call
        raise OodlabError(f"W&B did not save the dashboard: {summarize_error(error)}") from error
