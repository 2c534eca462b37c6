"""A streaming, error-tolerant parser for the XML of an Apple Health export, often malformed."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple
from xml.parsers import expat

from wfm_jax.core.errors import InputError
from wfm_jax.readers import limits
from wfm_jax.readers.containers import READ_ERRORS, FileOpener

_BLOCK_BYTES = 2**16
_MAX_TAG_BYTES = 2**20
_MALFORMED_XML_REASON = "damaged stretches of XML"


class XmlRecord(NamedTuple):
    """The attributes of a `Record` element, as text.

    Attributes:
        type: The HealthKit type identifier.
        unit: The unit of `value`.
        source_name: The name of the device or app that wrote the record.
        device_model: `Watch`, `iPhone` or an empty string. The full description of the device
            differs between records, so it is not kept.
        start: The start time, such as `2024-01-01 01:01:36 +0200`.
        end: The end time.
        value: A number, or the name of a category.
    """

    type: str
    unit: str
    source_name: str
    device_model: str
    start: str
    end: str
    value: str


def scan_xml_records(
    open_file: FileOpener, source: Path, zone_counts: Counter[str], lost_counts: Counter[str]
) -> Iterator[XmlRecord]:
    """Parse the records of an export. After malformed XML, parsing resumes at the next record.

    Args:
        open_file: Opens the XML file.
        source: Its path, for messages.
        zone_counts: A counter to update with the time zones that the metadata names.
        lost_counts: A counter to update with malformed regions and truncation.

    Yields:
        The records in file order.

    Raises:
        InputError: If elements are nested too deeply.
    """
    parser = _RecordParser(source, zone_counts, lost_counts)
    try:
        with open_file() as file:
            for block in _read_blocks(file):
                yield from parser.parse_block(block)
        lost_counts["files cut short"] += parser.is_truncated
    except InputError:
        raise
    except READ_ERRORS:
        lost_counts["files cut short or damaged in their zip"] += 1


def _read_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the document from its root element on, in blocks that each end before a tag.

    Some versions of iOS write an invalid DTD. Skipping the DTD also prevents entity expansion.
    """
    _, root_tag, remainder = file.read(_BLOCK_BYTES).partition(b"<HealthData")
    remainder = root_tag + remainder
    while remainder and (content := file.read(_BLOCK_BYTES)):
        last_tag_offset = max(content.rfind(b"<"), 0)
        yield remainder + content[:last_tag_offset]
        remainder = content[last_tag_offset:]
    yield remainder


class _RecordParser:
    """Collects records from expat, and restarts it at the next record after an error."""

    def __init__(self, source: Path, zone_counts: Counter[str], lost_counts: Counter[str]) -> None:
        self._source = source
        self._zone_counts = zone_counts
        self._lost_counts = lost_counts
        self._records: list[XmlRecord] = []
        self._open_tags: list[str] = []
        self._needs_restart = False
        self._restart_expat(prefix=b"")

    @property
    def is_truncated(self) -> bool:
        """Whether the input so far ends inside an element, other than after an error."""
        return bool(self._open_tags) and not self._needs_restart

    def parse_block(self, block: bytes) -> list[XmlRecord]:
        """Parse the next `block` of the document, and return the records that start in it."""
        self._records = []
        offset = 0
        while True:
            if self._needs_restart:
                offset = block.find(b"<Record ", offset)
                if offset < 0:
                    return self._records
                self._restart_expat(prefix=b"<HealthData>")
            try:
                self._expat.Parse(block[offset:])
                break
            except expat.ExpatError:
                self._lost_counts[_MALFORMED_XML_REASON] += 1
                offset += max(self._expat.ErrorByteIndex - self._parsed_bytes, 1)
                self._needs_restart = True
        self._parsed_bytes += len(block) - offset
        # expat would buffer an unterminated tag without limit.
        self._needs_restart = self._parsed_bytes - self._expat.CurrentByteIndex > _MAX_TAG_BYTES
        self._lost_counts[_MALFORMED_XML_REASON] += self._needs_restart
        return self._records

    def _restart_expat(self, prefix: bytes) -> None:
        self._open_tags.clear()
        self._expat = expat.ParserCreate("utf-8")
        self._expat.StartElementHandler = self._handle_start_tag
        self._expat.EndElementHandler = self._open_tags.remove
        self._expat.Parse(prefix)
        self._parsed_bytes = len(prefix)

    def _handle_start_tag(self, tag: str, attributes: dict[str, str]) -> None:
        open_tags = self._open_tags
        if tag == "Record":
            if "Correlation" not in open_tags:  # Those records are repeated at the top level.
                self._records.append(_make_record(attributes))
        elif attributes.get("key") == "HKTimeZone" and len(self._zone_counts) < limits.MAX_CHANNELS:
            self._zone_counts[attributes.get("value", "")] += 1
        open_tags.append(tag)
        if len(open_tags) > limits.MAX_NESTING_DEPTH:
            raise InputError(
                f"{self._source} nests its XML too deeply (over {limits.MAX_NESTING_DEPTH} "
                "levels). Export it again."
            )


def _make_record(attributes: dict[str, str]) -> XmlRecord:
    get = attributes.get
    device = get("device", "")
    if "model:Watch" in device:
        device_model = "Watch"
    elif "model:iPhone" in device:
        device_model = "iPhone"
    else:
        device_model = ""
    return XmlRecord(
        get("type", ""),
        get("unit", ""),
        get("sourceName", ""),
        device_model,
        get("startDate", ""),
        get("endDate", ""),
        get("value", ""),
    )
