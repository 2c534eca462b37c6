"""The metrics log: one record for each logged step, however often the run restarts."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from wfm_jax.core.paths import Path, is_remote, write_atomic

METRICS_FILE_NAME = "metrics.jsonl"

type MetricRecord = dict[str, Any]
"""The metrics of one step, with the step first."""

_COMPLETE_RECORD = re.compile(r'^\{"step"[^\n\0]*\}(?=\n)', re.MULTILINE)


def read_metrics(run_directory: Path) -> list[MetricRecord]:
    """Return the complete records in the log of `run_directory`.

    A kill can leave a line unfinished, and a crash can fill one with zeros. Both are skipped.
    """
    path = run_directory / METRICS_FILE_NAME
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in _COMPLETE_RECORD.findall(text)]


class MetricsSink:
    """A destination for metric records. Subclasses override the methods that they need."""

    def write_record(self, record: MetricRecord) -> None:
        """Receive `record`."""

    def flush(self) -> None:
        """Make all records durable. Called before each checkpoint."""

    def close(self) -> None:
        """Release any resources."""


class MetricsWriter(MetricsSink):
    """Writes `metrics.jsonl` in `run_directory`, which starts over with `earlier_records`."""

    def __init__(self, run_directory: Path, earlier_records: list[MetricRecord]) -> None:
        self._path = run_directory / METRICS_FILE_NAME
        self._lines = [json.dumps(record) + "\n" for record in earlier_records]
        write_atomic(self._path, "".join(self._lines))

    def write_record(self, record: MetricRecord) -> None:
        """Append `record`. An object in a bucket cannot be appended to, so it waits for `flush`."""
        self._lines.append(json.dumps(record) + "\n")
        if not is_remote(self._path):
            with self._path.open("a") as file:
                file.write(self._lines[-1])

    def flush(self) -> None:
        """Rewrite the file, if it is in a bucket."""
        if is_remote(self._path):
            write_atomic(self._path, "".join(self._lines))


@dataclass
class MetricsLog:
    """The records of a run in memory. Each new one is also passed to every sink."""

    records: list[MetricRecord] = field(default_factory=list)
    sinks: list[MetricsSink] = field(default_factory=list)

    def add_record(self, record: MetricRecord) -> None:
        """Append `record`, and write it to the sinks."""
        self.records.append(record)
        for sink in self.sinks:
            sink.write_record(record)

    def flush(self) -> None:
        """Flush the sinks."""
        for sink in self.sinks:
            sink.flush()

    def close(self) -> None:
        """Close the sinks."""
        for sink in self.sinks:
            sink.close()
