"""Rewrite every generated page. Run it from the repository root: python -m tools.references."""

from tools.references import DOCS_DIRECTORY, PAGE_RENDERERS, render_page

for page_name in PAGE_RENDERERS:
    (DOCS_DIRECTORY / page_name).write_text(render_page(page_name), "utf-8")
