"""TFDS builders of public PPG and ECG datasets, with one example for each record."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, override

import numpy as np
import pandas as pd

from wfm_jax.core.errors import InputError
from wfm_jax.core.imports import import_extra
from wfm_jax.data.tfds.builder import Builder, Example
from wfm_jax.readers.clinical import wfdb_records
from wfm_jax.readers.options import ReadOptions

_PPG_BP_LABELS_BY_COLUMN = {
    "Sex(M/F)": ("sex", str),
    "Age(year)": ("age", float),
    "BMI(kg/m^2)": ("bmi", float),
    "Systolic Blood Pressure(mmHg)": ("systolic", float),
    "Diastolic Blood Pressure(mmHg)": ("diastolic", float),
    "Heart Rate(b/m)": ("heart_rate", float),
    "Hypertension": ("hypertension", str),
}


class PpgBp(Builder):
    """PPG-BP (Liang et al., Sci Data 2018): three short fingertip PPGs from each of 219 people."""

    MANUAL_DOWNLOAD_INSTRUCTIONS = "Unpack the zip from doi:10.6084/m9.figshare.5459299 there."
    RATE_HZ = 1000.0
    UNITS: ClassVar = {"ppg": ""}
    LABELS: ClassVar = dict(_PPG_BP_LABELS_BY_COLUMN.values())

    @override
    def read_examples(self, directory: Path) -> tuple[int, Iterator[Example]]:
        import_extra("python_calamine", "excel")
        workbook_path = self.find_files(directory, "PPG-BP dataset.xlsx")[0]
        table = pd.read_excel(workbook_path, header=1, index_col="subject_ID", engine="calamine")
        names = {column: name for column, (name, _) in _PPG_BP_LABELS_BY_COLUMN.items()}
        labels = table[list(names)].rename(index=str, columns=names).to_dict("index")

        def read_example(path: Path) -> Example:
            subject_id = path.stem.partition("_")[0]
            try:
                ppg = np.array(path.read_text().split(), np.float32)
            except ValueError as error:
                raise InputError(f"{path} is corrupt ({error}). Unpack it again.") from None
            return {"subject": subject_id, "ppg": ppg, **labels.get(subject_id, {})}

        paths = self.find_files(directory, "[0-9]*_[123].txt")
        return len(paths), map(read_example, paths)


class Cinc2017(Builder):
    """The PhysioNet/CinC Challenge 2017 (Clifford et al.): short ECGs, with no subject ids."""

    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        "Put PhysioNet's training2017 directory and REFERENCE-v3.csv there."
    )
    RATE_HZ = 300.0
    UNITS: ClassVar = {"ecg": "mV"}
    LABELS: ClassVar = {"rhythm": str}

    @override
    def read_examples(self, directory: Path) -> tuple[int, Iterator[Example]]:
        reference_path = self.find_files(directory, "REFERENCE-v3.csv")[0]
        rhythms = {}
        for line in reference_path.read_text(errors="replace").split():
            record_name, _, rhythm = line.partition(",")
            rhythms[record_name] = rhythm

        def read_example(path: Path) -> Example:
            rhythm = rhythms.get(path.stem, "")
            return {"subject": path.stem, "rhythm": rhythm, **_read_channels(self, path)}

        paths = self.find_files(directory, "A[0-9]*.hea")
        return len(paths), map(read_example, paths)


class MimicPerformAf(Builder):
    """MIMIC PERform AF (Charlton et al., Physiol Meas 2022): 20 minutes from each of 35 people."""

    MANUAL_DOWNLOAD_INSTRUCTIONS = "Unpack both WFDB zips from doi:10.5281/zenodo.6807402 there."
    RATE_HZ = 125.0
    UNITS: ClassVar = {"ppg": "NU", "ecg": "mV", "resp": "pm"}
    LABELS: ClassVar = {"af": float}

    @override
    def read_examples(self, directory: Path) -> tuple[int, Iterator[Example]]:
        def read_example(path: Path) -> Example:
            match = re.search(r"<Original Subject ID>: (\w+)", path.read_text(errors="replace"))
            subject_id = match[1] if match else path.stem
            has_fibrillation = "non_af" not in path.stem
            return {"subject": subject_id, "af": has_fibrillation, **_read_channels(self, path)}

        paths = self.find_files(directory, "mimic_perform_*af_*.hea")
        return len(paths), map(read_example, paths)


def _read_channels(builder: Builder, header_path: Path) -> dict[str, np.ndarray]:
    """Return a WFDB record's channels, keyed by the first word of their names."""
    chunks: dict[str, list[np.ndarray]] = {}
    for recording in wfdb_records.read_recordings(header_path, ReadOptions()):
        if recording.lost:
            raise InputError(
                f"{header_path}: its record is corrupt or truncated. Download it again."
            )
        for channel in recording.channels:
            name = re.split(r"[\W_]", channel.name.lower())[0]
            if name not in builder.UNITS or channel.rate_hz != builder.RATE_HZ:
                raise InputError(f"{header_path} is not a record of {builder.name}. Remove it.")
            chunks.setdefault(name, []).append(channel.values)
    return {name: np.concatenate(values) for name, values in chunks.items()}
