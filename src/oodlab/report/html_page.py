"""The content of a report, and its rendering as one self-contained HTML file."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader

from oodlab.report.galleries import Gallery
from oodlab.report.plotting import ReportFigure
from oodlab.report.tables import Table


@dataclass(frozen=True)
class Section:
    """One topic of a page, in display order. A section with no content is omitted."""

    title: str
    findings: Sequence[str] = ()
    tables: Sequence[Table] = ()
    figures: Sequence[ReportFigure] = ()
    galleries: Sequence[Gallery] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.findings or self.tables or self.figures or self.galleries)


@dataclass(frozen=True)
class Page:
    """A report, in display order.

    Attributes:
        findings: The summary. Its first sentence is the headline.
        recommendations: Actions to take. Text between backticks is displayed as code.
        facts: Metadata, by heading.
        config: The run's config as YAML.
    """

    title: str
    findings: Sequence[str]
    recommendations: Sequence[str] = ()
    facts: dict[str, str] = field(default_factory=dict)
    sections: Sequence[Section] = ()
    config: str = ""

    def render_html(self) -> str:
        environment = Environment(loader=PackageLoader("oodlab.report"), autoescape=True, trim_blocks=True)
        environment.filters["data_uri"] = lambda png: f"data:image/png;base64,{b64encode(png).decode()}"
        return environment.get_template("page.html").render(page=self)
