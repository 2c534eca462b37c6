"""Small simulated inputs, under the file and variable names that the manual's examples use.

Each `write_*` function takes a path that is relative to the working directory.
"""

import functools
import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import wfm_jax
from tests.device_files import write_cwa
from tests.helpers import make_raw_table
from wfm_jax.data import risk_simulator
from wfm_jax.data.simulation import minute_simulator, waveform_simulator
from wfm_jax.recipes import load_recipe
from wfm_jax.signals.preprocessing import Preprocessing


def _shorten_id(subject_id):
    return f"p{subject_id[-2:]}"


SUBJECT_COUNT = 60
TRAITS = minute_simulator.simulate_traits(SUBJECT_COUNT, 0).rename(index=_shorten_id)
EXTRA_LABELS = {
    "diabetes": [0, 1] * (SUBJECT_COUNT // 2),
    "race": list("aabb") * (SUBJECT_COUNT // 4),
}


@functools.cache
def _make_minute_table():
    return make_raw_table(SUBJECT_COUNT, _shorten_id).round({"heart_rate": 1, "steps": 0})


@functools.cache
def _make_waveforms():
    """Return one minute of PPG and ECG at 125 Hz, with the shape [subjects, 2, samples]."""
    traits = waveform_simulator.simulate_traits(SUBJECT_COUNT, 0)
    recordings = waveform_simulator.simulate_recordings(
        traits, _load_preprocessing("papagei-s"), ["ppg", "ecg"], segment_count=6, day_count=1
    )
    signals = [[channel.values for channel in recording.channels] for recording in recordings]
    return np.array(signals, float)


def _make_directory(path):
    Path(path).mkdir(exist_ok=True)
    return Path(path)


def _load_preprocessing(recipe, settings=None):
    return Preprocessing(**load_recipe(recipe, settings)["segments"])


def write_subject_table(path):
    dates = {"wear_date": "2014-01-08", "death_date": None, "censor_date": "2023-12-31"}
    table = TRAITS[["age", "sex", "bmi"]].assign(**EXTRA_LABELS, **dates)
    table.rename_axis("subject").to_csv(path)


def write_label_workbook(path):
    TRAITS[["age"]].rename_axis("Id").to_excel(path)


def write_labeled_dataset(path):
    wfm_jax.simulate("lsm2", SUBJECT_COUNT, path, days=3, channels=2)
    subject_ids = minute_simulator.simulate_traits(SUBJECT_COUNT, 0).index
    wfm_jax.label(path, pd.DataFrame({"subject": subject_ids, **EXTRA_LABELS}))


def write_simulated_dataset(path, recipe, **options):
    wfm_jax.simulate(recipe, 20, path, **options)


def write_run(path):
    wfm_jax.pretrain("lsm2", "data", path)


def write_minute_table(path):
    _make_minute_table().head(2 * 1440).to_csv(path, index=False)


def write_minute_tables(path):
    directory = _make_directory(path)
    for subject_id, rows in _make_minute_table().groupby("subject"):
        rows.to_csv(directory / f"{subject_id}.csv", index=False)


def write_json_recordings(path):
    """Write the format that examples/reader.py reads."""
    directory = _make_directory(path)
    for subject_id, rows in _make_minute_table().groupby("subject"):
        content = {"start": "2024-01-01T00:00"}
        for channel in ("heart_rate", "steps"):
            content[channel] = json.loads(rows[channel].to_json(orient="values"))  # NaN is null
        (directory / f"{subject_id}.json").write_text(json.dumps(content))


def write_fitabase_export(path):
    directory = _make_directory(path)
    table = _make_minute_table().rename(columns={"subject": "Id"})
    heart_rate = table.dropna(subset="heart_rate")[["Id", "time", "heart_rate"]]
    heart_rate.columns = ["Id", "Time", "Value"]
    heart_rate.to_csv(directory / "heartrate_seconds_merged.csv", index=False)
    steps = table.fillna(0)[["Id", "time", "steps"]]
    steps.columns = ["Id", "ActivityMinute", "Steps"]
    steps.to_csv(directory / "minuteSteps_merged.csv", index=False)


def write_step_arrays(path):
    steps = _make_minute_table()["steps"].to_numpy().reshape(SUBJECT_COUNT, -1)
    np.savez(path, id=np.arange(SUBJECT_COUNT), steps=np.nan_to_num(steps, nan=-1), wear=steps >= 0)


def write_tfds_dataset(path):
    import tensorflow_datasets as tfds

    class MyStudy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            steps = tfds.features.Tensor(shape=(None,), dtype=np.float32)
            features = tfds.features.FeaturesDict({"participant": np.str_, "steps": steps})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for subject_id, steps in _make_minute_table().head(9000).groupby("subject")["steps"]:
                yield subject_id, {"participant": subject_id, "steps": steps.to_numpy(np.float32)}

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    MyStudy(data_dir=path, file_format="array_record").download_and_prepare(download_config=config)


def write_cwa_files(path, subject_count=SUBJECT_COUNT):
    directory = _make_directory(path)
    settings = {"segments.rate_hz": 50, "segments.seconds": 480}
    preprocessing = _load_preprocessing("accelerest", settings)
    traits = risk_simulator.simulate_traits(subject_count, 0)
    for recording in risk_simulator.simulate_recordings(traits, preprocessing, 1, 1):
        acceleration = np.column_stack([channel.values for channel in recording.channels])
        cwa_path = directory / f"{_shorten_id(recording.subject)}.cwa"
        write_cwa(cwa_path, acceleration, "2014-01-01T04:00:00", rate=50)


def write_external_cohort(path, seed):
    """Write an acceleration dataset, and its outcomes as `{path}.parquet`."""
    wfm_jax.simulate("accelerest", 30, path, seed=seed, segments=3)
    deaths = pd.read_csv(f"{path}/outcomes.csv").query("outcome == 'death'")
    deaths.assign(outcome="diabetes").to_parquet(f"{path}.parquet")


def write_sleep_stages(path):
    starts = pd.date_range("2014-01-01 04:00", periods=8, freq="min")
    ends = starts + pd.Timedelta("1min")
    intervals = pd.DataFrame({"start": starts, "end": ends, "stage": ["wake", "rem"] * 4})
    table = pd.concat(intervals.assign(subject=subject_id) for subject_id in TRAITS.index)
    table.to_csv(path, index=False)


def write_diagnoses(path):
    case_ids = TRAITS.index[np.arange(SUBJECT_COUNT) % 3 > 0]
    dates = pd.date_range("2015-01-01", periods=len(case_ids), freq="60D")
    pd.DataFrame({"subject": case_ids, "code": "E11.9", "date": dates}).to_csv(path, index=False)


def write_phecode_mapping(path):
    Path(path).write_text("code,phecode\nE11,diabetes\n")


def write_wfdb_records(path):
    import wfdb

    directory = _make_directory(path)
    for subject_id, signals in zip(TRAITS.index, _make_waveforms(), strict=True):
        wfdb.wrsamp(
            subject_id,
            fs=125,
            units=["NU", "mV"],
            sig_name=["PLETH", "II"],
            p_signal=signals.T,
            fmt=["16", "16"],
            write_dir=str(directory),
        )


def write_papagei_weights(path):
    from tests.inference.convert.test_import import make_random_state_dict, save_torch_checkpoint

    save_torch_checkpoint(path, make_random_state_dict())


def make_snippet_variables():
    """Return the variables that the Python snippets use without defining them."""
    minutes = _make_minute_table()[["heart_rate", "steps"]].to_numpy()
    stack = minutes.reshape(SUBJECT_COUNT, -1, 2).swapaxes(1, 2)
    ppg = _make_waveforms()[:, 0]
    subject_ids = TRAITS.index.to_numpy(str)
    return {
        "array": stack[0],
        "stack": stack,
        "ppg": ppg[0],
        "X": ppg,
        "ids": subject_ids,
        "labels": pd.DataFrame({"subject": subject_ids, "af": np.arange(SUBJECT_COUNT) % 2}),
    }


# For each page, the function that writes each input path. They run in the order listed.
WRITERS_BY_PAGE = {
    "README.md": {"my-files": write_minute_tables, "people.csv": write_subject_table},
    "accelerometry.md": {"wrists": write_cwa_files, "stages.csv": write_sleep_stages},
    "data.md": {
        "raw": partial(write_cwa_files, subject_count=2),
        "tables": write_minute_tables,
        "people.csv": write_subject_table,
        "week.npz": write_step_arrays,
        "fitbit": write_fitabase_export,
        "fitbit/people.xlsx": write_label_workbook,
        "wrist": write_labeled_dataset,
        "hip": partial(write_simulated_dataset, recipe="lsm2", days=3, channels=2, seed=1),
    },
    "evaluation.md": {
        "data": write_labeled_dataset,
        "run": write_run,
        "new-files": write_minute_tables,
    },
    "extending.md": {"files": write_json_recordings, "people.csv": write_subject_table},
    "imputation.md": {
        "data": write_labeled_dataset,
        "run": write_run,
        "minutes.csv": write_minute_table,
    },
    "language.md": {"minutes.csv": write_minute_table},
    "outcomes.md": {
        "diagnoses.csv": write_diagnoses,
        "phecodes.csv": write_phecode_mapping,
        "people.csv": write_subject_table,
    },
    "quickstart.md": {"fitbit": write_fitabase_export},
    "recipes.md": {
        "weeks": partial(write_simulated_dataset, recipe="wbm", channels=2),
        "events": partial(write_simulated_dataset, recipe="jets", channels=2),
    },
    "risk.md": {
        "cwa": write_cwa_files,
        "people.csv": write_subject_table,
        "diagnoses.csv": write_diagnoses,
        "phecodes.csv": write_phecode_mapping,
        "second": partial(write_external_cohort, seed=1),
        "new-people": partial(write_external_cohort, seed=2),
    },
    "studies.md": {"data": write_labeled_dataset},
    "tfds.md": {"prepared": write_tfds_dataset, "nhanes": write_labeled_dataset},
    "training.md": {"data": write_labeled_dataset},
    "waveforms.md": {
        "records": write_wfdb_records,
        "people.csv": write_subject_table,
        "papagei_s.pt": write_papagei_weights,
    },
}
