"""Bins that receive samples from more than one file."""

import numpy as np
import pandas as pd
import pytest

import wfm_jax
from wfm_jax.data.dataset import Dataset


def test_enmo_is_merged_when_two_files_fill_a_minute_equally(tmp_path):
    """The files overlap for 2 s. ENMO, which neither file contains, is merged like the axes."""
    for name, start, z in (("a", "00:00:00", 1.1), ("b", "00:01:29", 1.2)):
        times = pd.date_range(f"2024-01-01 {start}", periods=910, freq="100ms")
        table = pd.DataFrame({"subject": "p", "time": times, "x": 0, "y": 0, "z": z})
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    paths = sorted(tmp_path.glob("*.csv"))
    wfm_jax.ingest(paths, "lsm2", tmp_path / "data", set={"segments.min_seconds": 0})

    dataset = Dataset(tmp_path / "data")
    enmo_index = [channel["name"] for channel in dataset.channels].index("enmo")
    enmo = dataset.read_segments(np.arange(1))[0, enmo_index]
    assert enmo[:3] == pytest.approx([0.1, 0.1, 0.2], abs=1e-5)
