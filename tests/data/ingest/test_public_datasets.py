"""The ingest commands and counts in experiments/datasets/README.md."""

import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import run_cli

SPEC_DIRECTORY = Path(__file__).parents[3] / "experiments/datasets"
README = (SPEC_DIRECTORY / "README.md").read_text()
COMMANDS = {line.split()[-1]: line for line in re.findall(r"^wfm (.*)", README, re.M)}
FAST_DATASETS = (
    "lifesnaps",
    "welltory_covid",
    "mimic_perform_af",
    "device_files",
    "export_samples",
)


@pytest.mark.parametrize(
    "name",
    [
        name if name in FAST_DATASETS else pytest.param(name, marks=pytest.mark.slow)
        for name in COMMANDS
    ],
)
def test_documented_command_gives_the_documented_counts(
    public_data_directory, tmp_path, capsys, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    command = COMMANDS[name].replace("$WEEKS", re.search(r'WEEKS="(.*)"', README)[1])
    arguments = [
        argument.replace("$DATA", str(public_data_directory)).replace("$D", str(SPEC_DIRECTORY))
        for argument in shlex.split(command)
    ]
    summary = run_cli(capsys, *arguments)
    assert f"| `{name}` | {summary['subjects']:,} | {summary['segments']:,} |" in README
