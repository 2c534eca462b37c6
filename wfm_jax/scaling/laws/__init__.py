"""Scaling laws: functional forms, robust fitting, diagnostics and predictions."""
