"""Entry point of `python -m wfm_jax`."""

import sys

from wfm_jax.cli.main import launch

sys.exit(launch())
