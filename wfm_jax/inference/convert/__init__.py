"""Conversion of externally trained weights into runs."""
