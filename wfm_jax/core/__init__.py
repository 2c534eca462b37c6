"""Errors, configs, paths, hashing and logging: the layer that every other package imports."""
