"""Matplotlib figures, for the HTML reports and for image files."""
