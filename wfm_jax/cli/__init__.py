"""The `wfm` command line: argument parsing, dispatch to the Python API, and result formatting."""
