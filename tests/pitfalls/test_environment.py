"""The package's dependencies, and the environment variables that it documents."""

import ast
import functools
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import TINY_SETTINGS, get_state_digest, start_cli_process, to_set_flags

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CORE_REQUIREMENTS = PROJECT["dependencies"]
EXTRAS = PROJECT["optional-dependencies"]
EXTRA_REQUIREMENTS = [text for requirements in EXTRAS.values() for text in requirements]

get_distributions_by_module = functools.cache(packages_distributions)


def get_distribution_names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def get_providers(module):
    """Return the names of the installed distributions that provide the top-level `module`."""
    return set(map(canonicalize_name, get_distributions_by_module().get(module, [module])))


def iterate_imports():
    """Yield each top-level module that the package imports, with its extra or None."""
    for path in (ROOT / "wfm_jax").rglob("*.py"):
        text = path.read_text()
        yield from re.findall(r'import_extra\(\s*f?"(\w+)[^"]*",\s*"(\w+)"', text)
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from ((alias.name.split(".")[0], None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.split(".")[0], None


def test_every_import_is_declared_and_every_dependency_is_imported():
    # openmhc is the caller of its adapter, whose error message says how to install it.
    exempt = {*sys.stdlib_module_names, "wfm_jax", "openmhc"}
    imports = {(module, extra) for module, extra in iterate_imports() if module not in exempt}
    assert {("jax", None), ("edfio", "edf")} <= imports
    undeclared = [
        module
        for module, extra in imports
        if not get_providers(module) & get_distribution_names(EXTRAS.get(extra, CORE_REQUIREMENTS))
    ]
    assert undeclared == []
    imported = set().union(*(get_providers(module) for module, _ in imports))
    assert get_distribution_names(CORE_REQUIREMENTS) - imported == {"tzdata"}  # zoneinfo reads it.


def test_no_dependency_is_pinned_or_capped():
    operators = {
        specifier.operator
        for text in [*CORE_REQUIREMENTS, *EXTRA_REQUIREMENTS]
        for specifier in Requirement(text).specifier
    }
    assert operators <= {">=", "!="}


SCRIPT_WITH_HIDDEN_MODULES = """
import sys
dataset, output_directory, *hidden_modules = sys.argv[1:]

class HidingFinder:
    def __init__(self, finder):
        self.finder = finder
    def __getattr__(self, name):
        return getattr(self.finder, name)
    def find_spec(self, name, *arguments):
        return None if name in hidden_modules else self.finder.find_spec(name, *arguments)

sys.meta_path[:] = map(HidingFinder, sys.meta_path)

import wfm_jax
for name in wfm_jax.__all__:
    getattr(wfm_jax, name)
run = output_directory + "/run"
wfm_jax.pretrain("lsm2", dataset, run, set={settings})
wfm_jax.probe(run, dataset, "age")
wfm_jax.report(run)
wfm_jax.load(wfm_jax.export(run, output_directory + "/export")["export"])
assert not sys.modules.keys() & hidden_modules
"""


@pytest.mark.slow
def test_tensorflow_torch_and_extras_are_not_required(simulated_dataset, trained_run, tmp_path):
    optional = get_distribution_names(EXTRA_REQUIREMENTS)
    optional -= {*get_distribution_names(CORE_REQUIREMENTS), "wfm-jax"}
    hidden_modules = [
        module for module in get_distributions_by_module() if get_providers(module) <= optional
    ]
    assert {"sklearn", "tensorflow_datasets"} <= set(hidden_modules)
    script = SCRIPT_WITH_HIDDEN_MODULES.format(settings=TINY_SETTINGS)
    arguments = [simulated_dataset, tmp_path, "tensorflow", "torch", *hidden_modules]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert get_state_digest(tmp_path / "run") == get_state_digest(trained_run)


@pytest.mark.slow
def test_documented_flag_for_deterministic_gpu_runs_reaches_xla(
    simulated_dataset, trained_run, tmp_path
):
    (flag,) = re.findall(r"XLA_FLAGS=(\S*deterministic\S*)`", (ROOT / "docs/pods.md").read_text())

    def pretrain_with_flag(run, xla_flag):
        command = ["pretrain", "lsm2", "--data", simulated_dataset, "--out", run]
        command += to_set_flags(TINY_SETTINGS)
        variables = os.environ | {"XLA_FLAGS": xla_flag}
        with start_cli_process(
            *command, env=variables, stderr=subprocess.PIPE, text=True
        ) as process:
            _, stderr = process.communicate()
        return process.returncode, stderr

    exit_status, _ = pretrain_with_flag(tmp_path / "run", flag)
    assert exit_status == 0
    assert get_state_digest(tmp_path / "run") == get_state_digest(trained_run)

    # XLA rejects an unknown flag, which shows that it parsed the one above.
    misspelled_flag = flag.replace("=", "s=")
    exit_status, stderr = pretrain_with_flag(tmp_path / "misspelled", misspelled_flag)
    assert exit_status != 0
    assert misspelled_flag in stderr
