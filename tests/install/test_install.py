"""Installation into a new environment. It fetches the newest dependencies and the last commit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_in_a_clean_environment_outside_the_repository(tmp_path, source):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")

    def run_command(*command):
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    run_command(os.environ.get("PYTHON", sys.executable), "-m", "venv", "venv")
    scripts = tmp_path / "venv/bin"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(scripts / "pip", "wheel", "--no-deps", package)
        (package,) = tmp_path.glob("wfm_jax-*.whl")
    run_command(scripts / "pip", "install", package)

    assert list(tmp_path.glob("venv/lib/*/site-packages/wfm_jax/py.typed"))
    assert "lsm2" in run_command(scripts / "wfm", "recipes")
    run_command(scripts / "wfm", "demo")
    assert "image/svg+xml" in (tmp_path / "wfm-demo/report.html").read_text()
    assert (tmp_path / "wfm-demo/runs.csv").read_text().count(",finished,") == 14
