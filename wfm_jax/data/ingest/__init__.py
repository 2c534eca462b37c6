"""Conversion of recordings into a dataset of fixed-length segments."""
