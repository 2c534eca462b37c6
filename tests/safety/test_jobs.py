"""User-supplied strings are escaped or rejected in job scripts, manifests and the model card."""

import json
import os
import re
from functools import partial
from pathlib import Path

import pytest

import wfm_jax
from tests.reports.pages import UNSAFE_NAMES
from wfm_jax import InputError
from wfm_jax.cli.main import main
from wfm_jax.core.paths import to_path
from wfm_jax.reports.model_card import render_model_card
from wfm_jax.scaling.cluster.slurm import run_on_slurm


def expand_kubernetes_variables(argument):
    """Replace `$$` with `$`, and `$(NAME)` with `expanded`, as Kubernetes would."""
    return re.sub(
        r"\$\$|\$\(\w+\)", lambda match: "$" if match[0] == "$$" else "expanded", argument
    )


def test_jobset_container_receives_arguments_verbatim(capsys):
    arguments = ["probe", *UNSAFE_NAMES, "$$", "$(PROCESS)", "$$(PROCESS)", ""]
    command = ["jobset", "--image", "mine", "--chip", "h100", "--chips", "8", "--", *arguments]
    assert main(command) == 0
    job = json.loads(capsys.readouterr().out)["spec"]["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    received = [expand_kubernetes_variables(argument) for argument in container["args"]]
    assert container["command"] == ["wfm"]
    assert received[: len(arguments)] == arguments
    assert received[-1] == "expanded"


@pytest.mark.parametrize("name", ["5%test", "5%all", "a%%b", "a%20b", "a\\b", "two\nlines"])
def test_directory_that_slurm_would_rewrite_is_rejected(name, tmp_path):
    pytest.importorskip("submitit")
    with pytest.raises(InputError, match="Slurm would rewrite"):
        run_on_slurm([], to_path(tmp_path / name), {})


def test_slurm_option_with_a_line_break_is_rejected(tmp_path):
    pytest.importorskip("submitit")
    with pytest.raises(InputError, match="comment has a line break"):
        run_on_slurm([], to_path(tmp_path), {"comment": "two\nlines"})


@pytest.mark.slow
@pytest.mark.skipif("WFM_LOCAL_SLURM" not in os.environ, reason="run under tools/local-slurm")
def test_slurm_accepts_special_characters_in_directory_and_options(tmp_path):
    name = " ".join(name for name in UNSAFE_NAMES if not set(name) & set("/\n"))
    directory = tmp_path / name
    log_directory = directory / "slurm"
    tasks = [partial(Path.touch, directory / file_name) for file_name in ("a", "b")]
    options = {"comment": name, "job-name": "007", "setup": "echo ready", "time": "5"}
    run_on_slurm(tasks, to_path(log_directory), options)
    assert os.listdir(tmp_path) == [name]
    assert sorted(os.listdir(directory)) == ["a", "b", "slurm"]
    assert "--job-name=007" in next(log_directory.glob("*_submission.sh")).read_text()
    assert ["ready" in log.read_text() for log in log_directory.glob("*.out")] == [True, True]


def test_model_card_escapes_units_in_table_cells(trained_run, tmp_path):
    wfm_jax.export(trained_run, tmp_path)
    manifest = json.loads((tmp_path / "export.json").read_text())
    first_channel, second_channel = manifest["inputs"]["channels"]
    first_channel["unit"] = "<b>|x|</b>\n*"
    second_channel["unit"] = "`a`"
    card = render_model_card(manifest)
    assert r"| `<b>\|x\|</b> *` |" in card
    assert "| `` `a` `` |" in card
