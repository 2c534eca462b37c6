"""Time whole LSM-2 training runs, and OpenMHC's steps on the same days, model shape and device.

Each run has its own process, so that its peak memory can be measured. Rates are days a second.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from harness import BENCHMARK_DIRECTORY, print_rounded, run_measurement, select_device


class Case(NamedTuple):
    size: str
    channels: int
    patch: int
    batch: int
    missing: float
    steps: int
    peer_steps: int


CPU_CASES = {
    "xs": Case("xs", 26, 20, 8, 0.49, 200, 20),
    "xs-complete": Case("xs", 26, 20, 8, 0.0, 50, 12),
    "25m": Case("paper", 19, 10, 2, 0.49, 30, 4),
    "25m-complete": Case("paper", 19, 10, 2, 0.0, 14, 4),
}
GPU_CASES = {"111m": Case("b", 34, 20, 32, 0.49, 160, 30)}


def compare_with_peer(
    case: Case, directory: Path, peer_checkout: Path | None, peer_python: str
) -> dict[str, Any]:
    our_command = (sys.executable, BENCHMARK_DIRECTORY / "train_ours.py")
    case_json = json.dumps(case._asdict())
    prepared = run_measurement(*our_command, "prepare", directory, case_json)
    result = {"missing_patches": prepared["missing"]}
    run_names = ("first_run", "second_run")  # The second finds its compiled programs cached.
    for name in run_names:
        result[name] = run_measurement(
            *our_command, name, directory, case_json, XDG_CACHE_HOME=str(directory)
        )
    if peer_checkout is None:
        return result

    peer_command = (peer_python, BENCHMARK_DIRECTORY / "train_openmhc.py", peer_checkout)
    peer_case_json = json.dumps(case._asdict() | prepared)
    result["peer"] = run_measurement(*peer_command, directory, peer_case_json)
    for name in run_names:
        for measure in ("whole_run", "steps"):
            result[name][f"{measure}_ratio"] = result[name][measure] / result["peer"]["steps"]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CPU_CASES, help="default: all")
    parser.add_argument("--peer", type=Path, help="a checkout of AshleyLab/myheartcounts-dataset")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch")
    parser.add_argument("--steps", type=int, help="replaces the case's number of steps")
    parser.add_argument("--gpu", action="store_true", help="the 111M model on one GPU, in bfloat16")
    arguments = parser.parse_args()
    select_device(arguments.gpu)
    cpu_cases = {name: CPU_CASES[name] for name in arguments.case or CPU_CASES}
    for name, case in (GPU_CASES if arguments.gpu else cpu_cases).items():
        case = case._replace(steps=arguments.steps or case.steps)
        with tempfile.TemporaryDirectory() as directory:
            result = compare_with_peer(case, Path(directory), arguments.peer, arguments.peer_python)
        print_rounded({"case": name, **result})


if __name__ == "__main__":
    main()
