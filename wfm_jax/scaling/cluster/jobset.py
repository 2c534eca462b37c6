"""A Kubernetes JobSet that runs one `wfm` command on every host."""

import math
import re
from collections.abc import Sequence
from typing import Any

from wfm_jax.core.config import check_range
from wfm_jax.core.errors import InputError, make_unknown_name_error
from wfm_jax.training.devices.accelerators import ACCELERATORS

_COORDINATOR_PORT = 8476
_TPUS_PER_HOST = 4
_GPUS_PER_HOST = 8
_TERMINATION_GRACE_SECONDS = 300
_MAX_RESTARTS = 20  # each restart resumes from the last checkpoint
_JOB_NAME = "hosts"
_GKE_TPU_TYPES = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}
_COMPLETION_INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def make_jobset(
    arguments: Sequence[str],
    name: str,
    image: str,
    chip: str,
    chips_per_slice: int,
    topology: str | None,
    slice_count: int,
) -> dict[str, Any]:
    """Build the JobSet manifest of a multi-host command.

    TPU hosts discover each other through `--cluster`. GPU hosts get an explicit coordinator.

    Args:
        arguments: The arguments of `wfm`.
        name: The name of the JobSet.
        image: The container image.
        chip: A key of `ACCELERATORS`.
        chips_per_slice: The number of accelerators in each slice.
        topology: The shape of a TPU slice, such as `4x4`. GPUs ignore it.
        slice_count: The number of slices, which must be 1 for GPUs.

    Returns:
        The manifest, as JSON-compatible data.

    Raises:
        InputError: If an argument is invalid for `chip`.
    """
    if chip not in ACCELERATORS:
        raise make_unknown_name_error("chip", chip, ACCELERATORS)
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,30}[a-z0-9])?", name):
        raise InputError(
            f"--name must be at most 32 lowercase letters, digits and dashes, got '{name}'. Start "
            "it with a letter, and do not end it with a dash."
        )
    check_range("--chips", chips_per_slice, 1)
    is_tpu = ACCELERATORS[chip].platform == "tpu"
    check_range("--slices", slice_count, 1, math.inf if is_tpu else 1)
    chips_per_host = min(chips_per_slice, _TPUS_PER_HOST if is_tpu else _GPUS_PER_HOST)
    host_count, remainder = divmod(chips_per_slice, chips_per_host)
    if remainder:
        raise InputError(
            f"--chips must be a multiple of the {chips_per_host} on each host, "
            f"got {chips_per_slice}."
        )

    container: dict[str, Any] = {
        "name": "wfm",
        "image": image,
        "command": ["wfm"],
        # Kubernetes expands $(NAME) in arguments, unless the $ is doubled.
        "args": [argument.replace("$", "$$") for argument in arguments],
        "resources": {"limits": {"google.com/tpu" if is_tpu else "nvidia.com/gpu": chips_per_host}},
    }
    pod_spec: dict[str, Any] = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _TERMINATION_GRACE_SECONDS,
        "containers": [container],
    }
    metadata: dict[str, Any] = {"name": name}
    if is_tpu:
        _check_topology(topology, chips_per_slice)
        container["args"].append("--cluster")
        pod_spec["nodeSelector"] = {
            "cloud.google.com/gke-tpu-accelerator": _GKE_TPU_TYPES[chip],
            "cloud.google.com/gke-tpu-topology": topology,
        }
        metadata["annotations"] = {
            "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
        }
    else:
        coordinator = f"{name}-{_JOB_NAME}-0-0.{name}:{_COORDINATOR_PORT}"
        container["args"] += ["--coordinator", coordinator]
        container["args"] += ["--processes", str(host_count)]
        container["args"] += ["--process", "$(PROCESS)"]
        process_index = {"fieldRef": {"fieldPath": _COMPLETION_INDEX_FIELD}}
        container["env"] = [{"name": "PROCESS", "valueFrom": process_index}]

    job_spec = {
        "completionMode": "Indexed",
        "parallelism": host_count,
        "completions": host_count,
        "backoffLimit": 0,
        "template": {"spec": pod_spec},
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata,
        "spec": {
            "failurePolicy": {"maxRestarts": _MAX_RESTARTS},
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "replicatedJobs": [
                {"name": _JOB_NAME, "replicas": slice_count, "template": {"spec": job_spec}}
            ],
        },
    }


def _check_topology(topology: str | None, chip_count: int) -> None:
    dimensions = (topology or "").split("x")
    if not all(map(str.isdecimal, dimensions)) or math.prod(map(int, dimensions)) != chip_count:
        raise InputError(
            f"A TPU slice requires a --topology, such as 4x4, whose product is --chips "
            f"({chip_count}), got {topology or 'none'}."
        )
