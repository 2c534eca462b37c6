"""Assembly of a dataset directory from staged files or in-memory recordings."""

import os
import pathlib
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pyarrow as pa

from wfm_jax.core.errors import InputError, format_list
from wfm_jax.core.locking import check_output_directory
from wfm_jax.core.logging import make_progress_bar
from wfm_jax.core.paths import Path, is_remote
from wfm_jax.core.table_io import write_parquet
from wfm_jax.data.channels import ChannelSchema, merge_channel_schemas
from wfm_jax.data.dataset import SUBJECTS_FILE, Dataset
from wfm_jax.data.ingest.merging import TrackLocation, WindowMerger
from wfm_jax.data.ingest.segment_writer import write_segments
from wfm_jax.data.ingest.staging import StagedFile, StagedFileMetadata, stage_tracks
from wfm_jax.data.labels.label_tables import LabelTable, parse_track_labels
from wfm_jax.data.labels.subject_labels import write_subject_labels
from wfm_jax.data.labels.timed_labels import attach_events, attach_labels
from wfm_jax.data.leakage import write_signatures
from wfm_jax.data.manifests import DatasetManifest
from wfm_jax.data.records import SHARD_BYTES
from wfm_jax.data.splits import assign_folds
from wfm_jax.readers.options import ReadOptions
from wfm_jax.readers.recording import Recording
from wfm_jax.signals.preprocessing import Preprocessing
from wfm_jax.signals.tracks import group_into_tracks


@dataclass(frozen=True)
class DatasetAnnotations:
    """What a dataset stores besides its segments.

    Attributes:
        labels: Label tables, attached in order after the labels found in the recordings.
        folds: Fold of each subject ID, or None to assign folds by hash.
        covariates: Names of the labels to declare as covariates.
        manifest_fields: Values for the optional fields of `DatasetManifest`, and `simulated`.
        events: Events, with the columns of a timed `LabelTable`.
    """

    labels: Sequence[LabelTable] = ()
    folds: pd.Series | None = None
    covariates: Sequence[str] = ()
    manifest_fields: dict[str, Any] = field(default_factory=dict)
    events: pd.DataFrame | None = None


def write_dataset(
    recordings: Iterable[Recording],
    preprocessing: Preprocessing,
    output_directory: Path,
    labels: pd.DataFrame | None = None,
    simulated: bool = False,
    shard_bytes: int = SHARD_BYTES,
    events: pd.DataFrame | None = None,
) -> None:
    """Write a dataset from in-memory recordings.

    Args:
        recordings: Complete recordings, whose channel names and units are already canonical.
        preprocessing: Settings that define the segments.
        output_directory: New or empty directory.
        labels: Subject-level labels, indexed by subject ID.
        simulated: Whether to mark the dataset as simulated.
        shard_bytes: Size at which a new record shard is started.
        events: Events, with the columns of a timed `LabelTable`.
    """
    check_output_directory(output_directory)
    annotations = DatasetAnnotations(
        labels=[] if labels is None else [LabelTable(labels)],
        manifest_fields={"simulated": simulated},
        events=events,
    )
    tracks = (
        track for recording in recordings for track in group_into_tracks([recording], preprocessing)
    )
    with open_scratch_directory(output_directory) as scratch_directory:
        staged = StagedFile(StagedFileMetadata("the recordings"), scratch_directory / "staged")
        stage_tracks(tracks, ReadOptions(), preprocessing, staged.path, staged.metadata)
        assemble_dataset(
            [staged], preprocessing, scratch_directory, output_directory, annotations, shard_bytes
        )


@contextmanager
def open_scratch_directory(output_directory: Path) -> Generator[pathlib.Path]:
    """Yield a temporary directory. If `output_directory` is local, it is on the same file system.

    A dataset that is built in it can then be published by one rename.
    """
    parent = None if is_remote(output_directory) else pathlib.Path(output_directory.parent)
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".wfm-", dir=parent) as directory:
        yield pathlib.Path(directory)


def assemble_dataset(
    staged_files: Sequence[StagedFile],
    preprocessing: Preprocessing,
    scratch_directory: pathlib.Path,
    output_directory: Path,
    annotations: DatasetAnnotations,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Merge staged files into a dataset, and publish it atomically.

    Args:
        staged_files: Files that were staged with `preprocessing`.
        preprocessing: Settings that define the segments.
        scratch_directory: Local directory in which the dataset is built.
        output_directory: New or empty directory to publish it as.
        annotations: Its labels, folds and additional manifest fields.
        shard_bytes: Size at which a new record shard is started.

    Raises:
        InputError: If the files conflict, or every window is rejected.
    """
    directory = Path(scratch_directory) / "dataset"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    metadata = [staged.metadata for staged in staged_files]
    channels = merge_channel_schemas(_get_channel_schema(each, preprocessing) for each in metadata)
    locations = _group_tracks_by_subject(staged_files)
    merger = WindowMerger([channel["name"] for channel in channels], preprocessing)
    windows = (
        window
        for subject_id in make_progress_bar(sorted(locations), desc="subjects")
        for window in merger.iterate_windows(locations[subject_id])
    )
    written = write_segments(windows, channels, preprocessing, directory, shard_bytes)

    excluded = {
        "excluded by --where": sum(each.excluded for each in metadata),
        "copy of another recording": merger.duplicate_count,
    }
    rejected = dict(sorted((written.rejected + Counter(excluded)).items()))
    subjects = written.subjects
    if subjects.empty:
        raise _make_no_windows_error(rejected, preprocessing)
    track_minhashes = (
        [merger.read_minhash(location) for location in locations[subject_id]]
        for subject_id in subjects["subject"]
    )
    write_signatures(directory, zip(subjects.pop("marks"), track_minhashes, strict=True))
    subjects["fold"] = assign_folds(subjects["subject"], annotations.folds)
    write_parquet(directory / SUBJECTS_FILE, pa.Table.from_pandas(subjects))

    fields = {
        "subjects": len(subjects),
        "segments": sum(written.record_counts),
        "shards": written.record_counts,
        "rejected": rejected,
        "fingerprint": written.fingerprint,
        "layout": "grid",
        "channels": channels,
        "summed": sorted({name for each in metadata for name in each.summed}),
        "preprocessing": preprocessing,
        "simulated": False,
        "lost": {each.source: each.lost for each in metadata if each.lost},
        "notes": dict(sum((Counter(each.notes) for each in metadata), Counter())),
        "without_segments": len(locations) - len(subjects),
    }
    DatasetManifest.parse(fields | annotations.manifest_fields).write_to(directory)
    _write_labels(Dataset(directory), metadata, annotations)
    _publish_dataset(directory, output_directory)


def _get_channel_schema(
    metadata: StagedFileMetadata, preprocessing: Preprocessing
) -> ChannelSchema:
    if preprocessing.standardise:  # A z-score has no unit.
        return ChannelSchema(metadata.source, dict.fromkeys(metadata.units, ""), metadata.summed)
    return ChannelSchema(metadata.source, metadata.units, metadata.summed, metadata.rescaled)


def _group_tracks_by_subject(staged_files: Sequence[StagedFile]) -> dict[str, list[TrackLocation]]:
    locations = defaultdict(list)
    for metadata, path, rule_index in staged_files:
        for track in metadata.origins:
            locations[track.subject].append(TrackLocation(track, path, metadata.source, rule_index))
    return locations


def _make_no_windows_error(rejected: dict[str, int], preprocessing: Preprocessing) -> InputError:
    reasons = format_list(f"{count} {reason}" for reason, count in rejected.items())
    return InputError(
        f"No window was kept ({reasons or 'no data'}). A window requires "
        f"{preprocessing.min_seconds:g} s observed out of {preprocessing.seconds:g}. "
        "Check --rate or the time column, or lower --set segments.min_seconds."
    )


def _write_labels(
    dataset: Dataset, metadata: Sequence[StagedFileMetadata], annotations: DatasetAnnotations
) -> None:
    track_labels = [columns for each in metadata for columns in each.labels]
    for table in [*parse_track_labels(track_labels), *annotations.labels]:
        attach_labels(dataset, table)
    if annotations.events is not None:
        attach_events(dataset, annotations.events)
    if annotations.covariates:
        if dataset.read_subject_labels().columns.empty:
            raise InputError("--covariates names columns of the labels. Pass --labels too.")
        write_subject_labels(
            dataset.path, dataset.read_labels(), dataset.subjects["subject"], annotations.covariates
        )


def _publish_dataset(directory: Path, output_directory: Path) -> None:
    check_output_directory(output_directory)
    if not output_directory.exists() and not is_remote(output_directory):
        os.rename(directory, output_directory)
        return
    output_directory.mkdir(parents=True, exist_ok=True)
    # The manifest is moved last, since a directory without one is not a dataset.
    for path in sorted(directory.iterdir(), key=lambda path: path.name == "dataset.json"):
        if is_remote(output_directory):
            path.copy(output_directory / path.name)
        else:
            shutil.move(path, output_directory / path.name)
