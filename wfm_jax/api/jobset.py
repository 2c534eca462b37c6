"""`wfm jobset`."""

from collections.abc import Sequence
from typing import Any

from wfm_jax.scaling.cluster.jobset import make_jobset


def jobset(
    words: Sequence[str],
    image: str,
    chip: str,
    chips: int,
    topology: str | None = None,
    slices: int = 1,
    name: str = "wfm",
) -> dict[str, Any]:
    """Build a Kubernetes JobSet that runs one `wfm` command on every host.

    Args:
        words: The command's arguments, such as `["pretrain", "lsm2", "--data", ...]`. The
            multi-host flags are appended.
        image: A container image in which `wfm` is installed.
        chip: The accelerator type, such as `"v5e"` or `"h100"`.
        chips: The number of accelerators per slice.
        topology: The shape of a TPU slice, such as `"4x4"`. TPUs require it.
        slices: The number of TPU slices.
        name: The name of the JobSet.

    Returns:
        The JobSet manifest. As JSON, it is input for `kubectl apply -f -`.
    """
    return make_jobset(words, name, image, chip, chips, topology, slices)
