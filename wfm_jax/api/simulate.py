"""`wfm simulate`: write a simulated dataset."""

from collections.abc import Mapping
from typing import Any

from wfm_jax.core.paths import PathLike, to_path
from wfm_jax.data.simulation.run import simulate_dataset
from wfm_jax.recipes.ingest_target import load_ingest_target


def simulate(
    recipe: PathLike,
    subjects: int,
    out: PathLike,
    days: int | None = None,
    channels: int | None = None,
    missing: float | None = None,
    seed: int = 0,
    group_bias: float = 0,
    set: Mapping[str, Any] | None = None,
    segments: int | None = None,
    activities: bool | None = None,
) -> dict[str, Any]:
    """Write a simulated dataset, labeled with the traits that generated it.

    A waveform recipe gets its own signal: PPG, ECG or acceleration. A recipe with a grid of 1 Hz
    or less gets minute-level channels. For acceleration in segments of 2 minutes or more, the
    dataset also has an `outcomes.csv` for `risk`.

    Args:
        recipe: Recipe name, config file, run or export whose preprocessing to use.
        subjects: Number of subjects.
        out: New or empty directory for the dataset.
        days: Days recorded for each subject. The default is 3 for waveforms. Otherwise it is 7,
            or the length of 3 segments if that is longer.
        channels: Number of channels. The default is 1 for waveforms and otherwise 4.
            Acceleration always has 3.
        missing: Mean fraction of missing samples. The default is 0 for waveforms and otherwise 0.3.
        seed: Seed of the subjects. A larger dataset with the same seed starts with the same ones.
        group_bias: Size of a sensor error that affects one value of the label `group`.
        set: Config overrides by dotted key, such as `{"segments.seconds": 30}`.
        segments: Segments for each subject, for waveforms only. The default is 12, or 9 for
            acceleration in segments of 2 minutes or more.
        activities: Whether to add workouts to minute-level data, and log them and sleep as
            events. The default is true for a language recipe.

    Returns:
        The dataset's summary, as from `inspect`.
    """
    preprocessing, objective, _ = load_ingest_target(recipe, set)
    if activities is None:
        activities = objective == "language" and not preprocessing.is_waveform
    dataset = simulate_dataset(
        preprocessing,
        to_path(out),
        subject_count=subjects,
        seed=seed,
        day_count=days,
        channel_count=channels,
        segment_count=segments,
        missing_fraction=missing,
        group_bias=group_bias,
        activities=activities,
    )
    return dataset.get_summary()
