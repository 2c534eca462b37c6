"""`wfm demo`."""

from typing import Any

from wfm_jax.api.report import report
from wfm_jax.api.simulate import simulate
from wfm_jax.api.study import study
from wfm_jax.core.locking import lock_directory
from wfm_jax.core.manifests import has_manifest, write_manifest
from wfm_jax.core.paths import PathLike, to_path

DEMO_STUDY = {
    "recipe": "lsm2",
    "set": {"model.patch": 60, "train.warmup": 50, "train.eval_every": 400},
    "grid": [
        {
            "objective": "masked",
            "model.size": ["5xs", "4xs", "3xs", "xxs"],
            "train.steps": [200, 400, 800],
        },
        {"objective": ["contrastive", "jepa"], "model.size": "4xs", "train.steps": 800},
    ],
    "eval": ["resting_heart_rate"],
}


def demo(out: PathLike = "wfm-demo") -> dict[str, Any]:
    """Simulate a cohort, run a small study on it, and write the study's report.

    Args:
        out: The output directory. An interrupted demo in it is resumed.

    Returns:
        The paths of the `table` of runs and of the `report`.
    """
    directory = to_path(out)
    dataset_directory = directory / "data"
    with lock_directory(directory, "demo") as write_demo_manifest:
        write_demo_manifest({})
        if not has_manifest(dataset_directory, "dataset"):
            simulate("lsm2", subjects=800, out=dataset_directory, days=3, channels=2)
        # `study` accepts a directory that is not empty only if it has a study manifest.
        write_manifest(directory, "study", {"design": DEMO_STUDY})
    table_path = study(DEMO_STUDY, dataset_directory, directory)["table"]
    return {"table": table_path, **report(directory)}
