"""Simulators of wearable data with known ground truth."""
