"""Names that are unsafe in HTML, CSV, paths or shells, and a parser for report pages."""

import base64
import csv
import io
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd

REPORT_KINDS = ["study", "run", "probe", "risk"]
UNSAFE_NAMES = [
    "<b>x</b>",
    "=1+1",
    "@a",
    "-3 days",
    "a/b",
    "../x",
    "$x$",
    'it\'s "q"',
    "a b;c",
    "100%",
    "$(HOME)",
    "two\nlines",
    "心拍 é",
    "_name",
]
_SVG_NAMESPACE = "{http://www.w3.org/2000/svg}"


class ParsedPage(HTMLParser):
    """The start `tags` of an HTML file, with their attributes, and its unescaped `text`."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find_all(self, tag):
        """Return the attributes of each element named `tag`."""
        return [attributes for name, attributes in self.tags if name == tag]

    def get_downloads(self, suffix):
        """Return the file name and content of each download link whose name ends in `suffix`."""
        return [
            (link["download"], base64.b64decode(link["href"].partition(",")[2]))
            for link in self.find_all("a")
            if link["download"].endswith(suffix)
        ]

    def read_plot_data(self, prefix):
        """Return the table of the only CSV download whose name starts with `prefix`."""
        downloads = self.get_downloads(".csv")
        (content,) = (content for name, content in downloads if name.startswith(prefix))
        return pd.read_csv(io.BytesIO(content))


def extract_svg_texts(content):
    """Return the texts of an SVG, and assert that it has no raster, script or external link."""
    elements = list(ElementTree.fromstring(content).iter())
    tags = {element.tag.removeprefix(_SVG_NAMESPACE) for element in elements}
    assert {"svg", "path", "text"} <= tags
    assert tags.isdisjoint({"image", "script", "foreignObject"})
    links = [
        value for element in elements for key, value in element.items() if key.endswith("href")
    ]
    assert all(link.startswith("#") for link in links)
    return [element.text for element in elements if element.tag == f"{_SVG_NAMESPACE}text"]


def find_formula_cells(content):
    """Return the cells of a CSV file that a spreadsheet would evaluate as formulas."""
    rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
    cells = pd.Series([cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))])
    return cells[pd.to_numeric(cells, errors="coerce").isna()].tolist()
