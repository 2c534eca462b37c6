"""Readers that turn sensor files into `Recording`s.

Each file format is a module with `can_read(path)` and `read_recordings(path, options)`.
`registry` lists the formats and selects one for a path.
"""
