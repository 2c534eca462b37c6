"""The peak figures of each accelerator, as its maker publishes them."""

from typing import NamedTuple


class Accelerator(NamedTuple):
    """One chip."""

    platform: str
    device_kinds: tuple[str, ...]
    """The prefixes of its JAX `device_kind`."""
    flops: float
    """Dense bfloat16 FLOP/s."""
    memory: float
    """Bytes."""
    link: float
    """Bytes sent each second: one ring of a TPU's links, or a GPU's part of its host's network."""


ACCELERATORS = {
    "v4": Accelerator("tpu", ("TPU v4",), 275e12, 32e9, 90e9),
    "v5e": Accelerator("tpu", ("TPU v5 lite", "TPU v5e"), 197e12, 16e9, 90e9),
    "v5p": Accelerator("tpu", ("TPU v5",), 459e12, 95e9, 180e9),
    "v6e": Accelerator("tpu", ("TPU v6 lite", "TPU v6e"), 918e12, 32e9, 180e9),
    "a100": Accelerator("gpu", ("NVIDIA A100",), 312e12, 80e9, 25e9),
    "h100": Accelerator("gpu", ("NVIDIA H100 80GB HBM3",), 989e12, 80e9, 50e9),
    "h200": Accelerator("gpu", ("NVIDIA H200",), 989e12, 141e9, 50e9),
}


def get_peak_flops(device_kind: str, device_count: int) -> float | None:
    """Return the peak FLOP/s of `device_count` devices of `device_kind`, or None if unknown."""
    for accelerator in ACCELERATORS.values():
        if device_kind.startswith(accelerator.device_kinds):
            return device_count * accelerator.flops
    return None
