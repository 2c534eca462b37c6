"""The multi-host flags of `wfm`."""

from wfm_jax.scaling.cluster.distributed import initialize_distributed


def connect(
    coordinator: str | None = None,
    processes: int | None = None,
    process: int | None = None,
    cluster: bool = False,
) -> None:
    """Join a multi-host job. Call this once in every process, before any other function.

    Pass either `coordinator`, `processes` and `process`, or `cluster` alone.

    Args:
        coordinator: `HOST:PORT` of process 0, which listens only on that address.
        processes: The total number of processes.
        process: The index of this process, from 0.
        cluster: Detect the other arguments from Slurm, Kubernetes or a TPU pod.
    """
    initialize_distributed(coordinator, processes, process, detect_cluster=cluster)
