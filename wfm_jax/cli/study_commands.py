"""The commands that run and analyze studies, and plan cluster jobs."""

import argparse

from wfm_jax.cli import flags


def add_commands(add_command: flags.CommandFactory) -> None:
    """Register the study and cluster commands through `add_command`."""
    _add_study_arguments(add_command("study", "train a grid of runs, or resume it"))
    _add_fit_arguments(add_command("fit", "fit a scaling law to a study or a table of runs"))
    _add_report_arguments(add_command("report", "write report.html for a run or a study"))
    _add_plan_arguments(
        add_command("plan", "estimate memory, communication and time on a target accelerator")
    )
    _add_jobset_arguments(add_command("jobset", "print a Kubernetes JobSet for a wfm command"))


def _add_study_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", help="Python file whose get_config() returns the study config")
    add("--data", required=True, metavar="DATASET", help="training dataset or mixture")
    add("--out", required=True, metavar="DIR", help="study directory; an existing one is resumed")
    add(
        "--eval",
        action="append",
        metavar="[DATASET:]TARGET",
        help="label to score each run on with a linear probe (default DATASET: --data); repeatable",
    )
    add(
        "--dry-run",
        action="store_true",
        help="list the runs with their FLOPs and estimated time, and write nothing",
    )
    add("--executor", choices=["local", "slurm"], help="where runs execute (default: local)")
    add(
        "--slurm",
        type=flags.parse_key_value,
        action=flags.MergeAction,
        metavar="KEY=VALUE",
        help="sbatch option for --executor slurm, such as partition=gpu; repeatable",
    )
    flags.add_multihost_flags(parser)
    flags.add_set_flag(parser, "a config key in every run, or pin a grid axis")


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", help="study directory, or a table with one row per run")
    add(
        "--law",
        choices=["joint", "isoflop", "repeats", "power", "people"],
        help="functional form (default: joint)",
    )
    add(
        "--x",
        action="append",
        metavar="COLUMN",
        help="columns of the law's axes, in order; repeatable (default: those of the form)",
    )
    add("--y", metavar="COLUMN", help="column of the loss or score to fit (default: loss)")
    add(
        "--where",
        action="append",
        metavar="COLUMN=VALUE",
        help="keep only the runs that match; also !=, <, <=, > and >=; repeatable",
    )
    add(
        "--budget",
        action="append",
        type=float,
        metavar="FLOPS",
        help="report the compute-optimal model size for this budget; repeatable",
    )
    add(
        "--predict",
        action="append",
        type=flags.parse_named_numbers,
        metavar="AXIS=VALUE,...",
        help="predict a new run at these axis values; repeatable",
    )
    add(
        "--fix",
        action=flags.MergeAction,
        type=flags.parse_named_numbers,
        metavar="NAME=VALUE",
        help="fix a coefficient at this value; repeatable",
    )
    add("--shared-exponent", action="store_true", help="constrain beta = alpha in the joint law")
    add(
        "--squares",
        action="store_true",
        help="minimize squared residuals instead of the Huber loss of log residuals",
    )
    add(
        "--frontier",
        action="store_true",
        help="fit the power law only to the Pareto frontier: runs that no cheaper run outperforms",
    )
    add("--draws", type=int, metavar="N", help="number of bootstrap resamples (default: 1000)")
    add("--plot", metavar="FILE", help="plot the runs and the law to an .svg, .png or .pdf file")
    flags.add_decimal_flag(parser)


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="run or study directory")
    parser.add_argument(
        "--data", metavar="DATASET", help="current path of the training dataset, if it has moved"
    )


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", help="recipe name or config file")
    add("--chip", required=True, metavar="NAME", help="accelerator type, such as v5e or h100")
    add("--chips", required=True, type=int, metavar="N", help="number of accelerators")
    add(
        "--data",
        metavar="DATASET",
        help="dataset that gives the input shape and token counts (default: simulated data)",
    )
    add(
        "--channels",
        type=int,
        metavar="N",
        help="number of channels in the simulated data (default: 26, or 1 for waveforms)",
    )
    flags.add_set_flag(parser)


def _add_jobset_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="+", metavar="WORD", help="arguments of the wfm command to run, after --")
    add("--image", required=True, help="container image in which wfm is installed")
    add("--chip", required=True, metavar="NAME", help="accelerator type, such as v5e or h100")
    add("--chips", required=True, type=int, metavar="N", help="number of accelerators per slice")
    add("--topology", help="topology of a TPU slice, such as 4x4")
    add("--slices", type=int, metavar="N", help="number of TPU slices (default: 1)")
    add("--name", help="name of the JobSet (default: wfm)")
