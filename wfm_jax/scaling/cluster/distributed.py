"""Initialization of multi-host JAX."""

import jax

from wfm_jax.core.errors import InputError

HEARTBEAT_TIMEOUT_SECONDS = 30


def initialize_distributed(
    coordinator: str | None = None,
    process_count: int | None = None,
    process_index: int | None = None,
    detect_cluster: bool = False,
) -> None:
    """Connect this process to the others of its job.

    Args:
        coordinator: `HOST:PORT` of process 0, which listens only on that address.
        process_count: The total number of processes.
        process_index: The index of this process.
        detect_cluster: Detect the other three arguments from Slurm, Kubernetes or a TPU pod.

    Raises:
        InputError: If the arguments are inconsistent, or no cluster is detected.
    """
    usage = "Pass --coordinator, --processes and --process together, or --cluster alone."
    if detect_cluster:
        if (coordinator, process_count, process_index) != (None, None, None):
            raise InputError(usage)
    elif coordinator is None or process_count is None or process_index is None:
        raise InputError(usage)
    elif not coordinator.rpartition(":")[2].isdigit():
        raise InputError(f"--coordinator must be HOST:PORT, got '{coordinator}'.")
    elif not 0 <= process_index < process_count:
        raise InputError(
            f"--process must be from 0 to --processes - 1, got --process {process_index} and "
            f"--processes {process_count}."
        )
    jax.config.update("jax_enable_preemption_service", False)  # the trainer handles SIGTERM itself
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            cluster_detection_method=None if detect_cluster else "deactivate",
            coordinator_bind_address=coordinator,
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
        )
    except ValueError as error:
        raise InputError(
            f"No cluster was detected ({error}). Pass --coordinator instead."
        ) from None
