"""Early stopping. It reads only the log, so a resumed run decides as an unbroken one would."""

from wfm_jax.training.storage.metrics import MetricRecord


def find_best_step(records: list[MetricRecord]) -> int | None:
    """Return the first step with the lowest `val_loss` in `records`, or None if they have none."""
    evaluations = [record for record in records if "val_loss" in record]
    if not evaluations:
        return None
    return min(evaluations, key=lambda record: record["val_loss"])["step"]


def should_stop_early(records: list[MetricRecord], patience: int) -> bool:
    """Return whether `records` has `patience` evaluations after its best. 0 never stops."""
    best_step = find_best_step(records) if patience else None
    if best_step is None:
        return False
    later_count = sum("val_loss" in record and record["step"] > best_step for record in records)
    return later_count >= patience
