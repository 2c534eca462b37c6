"""Execute each page's commands and snippets in order, on simulated inputs and with tiny runs."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import jax
import pytest

from tests.docs import example_inputs
from tests.docs.pages import (
    MANUAL_PAGES,
    NOTEBOOK,
    ROOT,
    get_declared_filename,
    parse_wfm_commands,
    read_code_blocks,
    split_shell_lines,
)
from wfm_jax.cli.main import main
from wfm_jax.data.simulation import minute_simulator
from wfm_jax.recipes import accelerest
from wfm_jax.training.devices import compilation
from wfm_jax.training.setup import prepare_training

pytestmark = pytest.mark.slow

SKIP_PATTERNS_BY_REASON = {
    "installs packages": r"^(make|pip|source) ",
    "needs a cluster": r"--coordinator|--cluster|--executor slurm|^gcloud |kubectl",
    "needs a cloud bucket": r"gs://",
    "needs downloaded files": r"^wfm tfds |tfds:nhanes",
    "is a benchmark": r"^tools/bench",
}
SKIP_PATTERN = re.compile("|".join(SKIP_PATTERNS_BY_REASON.values()))
PREPARE_TRAINING_CALLERS = (
    "wfm_jax.evaluation.finetune_setup",
    "wfm_jax.scaling.cluster.capacity",
    "wfm_jax.scaling.study.planner",
    "wfm_jax.training.pretraining",
)


def list_snippets(page):
    """Return `(language, code)` for each Python or TOML block, and each runnable shell line."""
    snippets = []
    for language, code in read_code_blocks(page):
        if language == "sh":
            lines = split_shell_lines(code)
            snippets += [("sh", line) for line in lines if not SKIP_PATTERN.search(line)]
        elif language != "text":
            snippets.append((language, code))
    return snippets


def shrink_config(config):
    """Return `config` with a tiny model and a short run.

    Three model sizes remain distinct, so that a law can still be fitted. Everything else gets the
    same shapes, so that pages share compiled programs.
    """
    model = config.model
    overrides = {
        "model.size": model.size if model.size in ("4xs", "3xs") else "5xs",
        "model.patch": 60 if model.patch == 20 else model.patch,
        "data.validation_segments": 16,
    }
    short_run = {
        "steps": max(2, config.train.steps // 200),
        "flops": config.train.flops / 1000,
        "batch": 8,
        "warmup": 1,
    }
    train = config.train.model_copy(update=short_run)
    return config.apply_overrides(overrides).model_copy(update={"train": train})


@pytest.fixture(scope="module", autouse=True)
def fast_compilation():
    """Disable XLA optimizations, which cost more time than they save in runs this short."""
    jax.config.update("jax_disable_most_optimizations", True)
    with mock.patch.object(compilation, "_CPU_OPTIONS", compilation._CPU_OPTIONS_UNOPTIMIZED):
        yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # other tests compare runs bit for bit


@pytest.fixture(autouse=True)
def small_workloads(monkeypatch):
    """Shrink every training config, simulated cohort and acceleration segment."""
    simulate_traits = minute_simulator.simulate_traits
    get_accelerest_config = accelerest.get_config

    def prepare_small_training(config, *args, **kwargs):
        return prepare_training(shrink_config(config), *args, **kwargs)

    def simulate_few_traits(subject_count, seed):
        return simulate_traits(min(subject_count, example_inputs.SUBJECT_COUNT), seed)

    def get_short_segment_config():
        config = get_accelerest_config()
        config.segments.seconds = 240.0
        return config

    for module in PREPARE_TRAINING_CALLERS:
        monkeypatch.setattr(f"{module}.prepare_training", prepare_small_training)
    monkeypatch.setattr(minute_simulator, "simulate_traits", simulate_few_traits)
    monkeypatch.setattr(accelerest, "get_config", get_short_segment_config)


def run_shell_line(line):
    """Run the `wfm` command in `line`, and check that it writes the outputs that it names."""
    (arguments,) = parse_wfm_commands(os.path.expandvars(line))
    assert main(arguments) == 0, line
    if not re.search("--dry-run|--part", line):
        output_paths = re.findall(r"--(?:out|plot|report) (\S+)", line)
        assert all(map(os.path.exists, output_paths)), line


@pytest.mark.parametrize(
    "page",
    [page for page in (*MANUAL_PAGES, NOTEBOOK) if list_snippets(page)],
    ids=lambda page: page.name,
)
def test_page_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    shutil.copytree(ROOT / "examples", "examples")
    for path, write_input in example_inputs.WRITERS_BY_PAGE.get(page.name, {}).items():
        write_input(path)
    namespace = {} if page == NOTEBOOK else example_inputs.make_snippet_variables()

    for language, code in list_snippets(page):
        if filename := get_declared_filename(code):
            Path(filename).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            run_shell_line(code)
