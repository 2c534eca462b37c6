"""Datasets: ingestion, storage, labels, subject splits, batch sampling and simulation."""
