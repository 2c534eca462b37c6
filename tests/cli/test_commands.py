import argparse
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import TINY_SETTINGS, make_minute_table, make_run_table, run_cli, to_set_flags
from wfm_jax.cli.arguments import make_parser
from wfm_jax.cli.main import main


@pytest.mark.long
def test_pipeline_from_a_table_to_a_report(tmp_path, capsys):
    subject_ids = [f"{index:03d}" for index in range(40)]
    table = tmp_path / "raw.csv"
    make_minute_table(subject_ids).to_csv(table, index=False)
    labels = tmp_path / "labels.csv"
    labels.write_text("subject,age\n" + "".join(f"{name},{name}\n" for name in subject_ids))
    dataset = tmp_path / "data"
    run = tmp_path / "run"

    summary = run_cli(capsys, "inspect", table)
    assert summary["start"] == "2024-03-12T00:00:00"
    assert summary["channels"][1] == {
        "name": "steps",
        "unit": "",
        "rate_hz": 1 / 60,
        "samples": 72_000,
        "mean": pytest.approx(20, abs=0.1),
    }
    run_cli(capsys, "ingest", table, "--for", "lsm2", "--out", dataset)
    assert run_cli(capsys, "label", dataset, labels)["matched"] == 40
    assert run_cli(capsys, "inspect", dataset)["segments"] == 80
    flags = ["--data", dataset, "--out", run, "--holdout", 1, *to_set_flags(TINY_SETTINGS)]
    run_cli(capsys, "pretrain", "lsm2", *flags)
    assert run_cli(capsys, "inspect", run)["step"] == 20
    assert run_cli(capsys, "embed", run, dataset, "--out", tmp_path / "e.parquet")["rows"] == 80
    probe_arguments = ["probe", run, "--data", dataset, "--target", "age"]
    rows = run_cli(capsys, *probe_arguments)["rows"]
    assert {"model", "untrained", "constant"} <= {row["features"] for row in rows}
    assert all(row["low"] <= row["value"] <= row["high"] for row in rows)
    assert run_cli(capsys, "report", run)["report"] == str(run / "report.html")

    for arguments in (["inspect", run], ["inspect", dataset], ["recipes"], probe_arguments):
        assert main(list(map(str, arguments))) == 0
        assert capsys.readouterr().out


def test_fit_prints_and_plots(tmp_path, capsys):
    make_run_table().to_csv(tmp_path / "runs.csv", index=False, sep=";", decimal=",")
    plot = tmp_path / "a.svg"
    arguments = ["fit", str(tmp_path), "--predict", "params=1e9,tokens=1e10", "--plot", str(plot)]
    assert run_cli(capsys, *arguments)["coefficients"].keys() == {"E", "A", "B", "alpha", "beta"}
    assert main(arguments) == 0
    assert "At params 1,000,000,000" in capsys.readouterr().out
    assert "loss against compute" in plot.read_text()


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        (
            "ingest a.csv --for lsm2 --out x --channels heart_rat",
            "a.csv: no channel 'heart_rat'. Did you mean 'heart_rate'?",
        ),
        ("ingest empty.csv --for lsm2 --out x", "empty.csv is empty"),
        ("ingest header.csv --for lsm2 --out x", "header.csv is empty"),
        ("ingest empty.parquet --for lsm2 --out x", "empty.parquet cannot be read"),
        ("ingest empty.npz --for lsm2 --out x --rate 1", "empty.npz is empty"),
        ("ingest objects.npz --for lsm2 --out x --rate 1", "Python objects"),
        ("ingest absent.csv --for lsm2 --out x", "absent.csv does not exist"),
        ("ingest a.csv --for lsm2 --out .", "would be overwritten"),
        ("ingest a.csv --for lsm22 --out x", "Did you mean 'lsm2'?"),
        ("ingest a.csv --for lsm2 --out x --rate 1/300", "--set segments.rate_hz=1/300"),
        ("ingest a.csv --for lsm2 --out x --rate 50", "No window was kept"),
        (
            "pretrain lsm2 --data two --out x --set train.step=5",
            "no config key 'train.step'. Did you mean 'train.steps'?",
        ),
        ("pretrain lsm2 --data two --out x --set train.batch=0", "train.batch must be at least 1"),
        ("pretrain lsm2 --data two --out x", "too few subjects for a split"),
        ("pretrain lsm2 --data DATASET --out x --set model.patch=7", "must divide"),
        ("pretrain lsm2 --data DATASET --out x --set mesh.fsdp=3", "there are 1 devices"),
        ("pretrain lsm2 --data DATASET --out x --holdout 9", "no subject is in fold 9"),
        ("pretrain lsm2 --data a.csv --out x", "is not a dataset"),
        ("fit a.csv", "no column 'params'"),
    ],
)
def test_invalid_input_exits_with_2_and_names_the_cause(
    simulated_dataset, tmp_path, monkeypatch, capsys, command, expected_message
):
    monkeypatch.chdir(tmp_path)
    make_minute_table().to_csv("a.csv", index=False)
    for name in ("empty.csv", "empty.parquet", "empty.npz"):
        (tmp_path / name).touch()
    (tmp_path / "header.csv").write_text("time,hr\n")
    np.savez("objects.npz", x=np.array([{}]))
    if " two " in command:
        run_cli(capsys, "ingest", "a.csv", "--for", "lsm2", "--out", "two")
    assert main(command.replace("DATASET", str(simulated_dataset)).split()) == 2
    stdout, stderr = capsys.readouterr()
    assert expected_message in stderr
    assert not stdout
    assert not (tmp_path / "x").exists()


def test_every_argument_has_a_help_text():
    (commands,) = (
        action
        for action in make_parser()._actions
        if isinstance(action, argparse._SubParsersAction)
    )
    for name, parser in commands.choices.items():
        assert [action.dest for action in parser._actions if not action.help] == [], name
        assert parser.format_help()


def test_cli_import_loads_neither_jax_nor_numpy():
    code = "import sys, wfm_jax.cli.main; sys.exit(bool({'jax', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_table_functions_import_no_jax_and_no_function_initializes_a_backend():
    code = """
import sys, wfm_jax, wfm_jax.cli.output
wfm_jax.ingest, wfm_jax.simulate, wfm_jax.fit, wfm_jax.outcomes, wfm_jax.jobset, wfm_jax.inspect
assert "jax" not in sys.modules
[getattr(wfm_jax, name) for name in dir(wfm_jax)]
from jax._src.xla_bridge import backends_are_initialized
assert not backends_are_initialized() and "scipy.stats" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("statement", "expected_status"), [("config.train.steps = 2", 0), ("config.train.stpes = 2", 2)]
)
def test_config_file_is_a_recipe_and_its_keys_are_checked(
    simulated_dataset, tmp_path, capsys, statement, expected_status
):
    recipe = tmp_path / "mine.py"
    recipe.write_text(
        "from wfm_jax.recipes import lsm2\n"
        "def get_config():\n"
        "    config = lsm2.get_config()\n"
        f"    {statement}\n"
        "    return config"
    )
    overrides = {key: value for key, value in TINY_SETTINGS.items() if key != "train.steps"}
    arguments = ["pretrain", recipe, "--data", simulated_dataset, "--out", tmp_path / "run"]
    assert main([*map(str, arguments), *to_set_flags(overrides)]) == expected_status
    stdout, stderr = capsys.readouterr()
    if expected_status:
        assert "Did you mean 'train.steps'" in stderr
    else:
        assert "step: 2\n" in stdout
