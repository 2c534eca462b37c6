"""Presentation of results: text tables, figures, HTML reports and model cards."""
