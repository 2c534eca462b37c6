"""The Python function of each command. Each resolves its arguments and calls a lower package."""
