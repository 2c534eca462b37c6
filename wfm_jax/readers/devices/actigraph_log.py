"""Scans the records of `log.bin` in a `.gt3x` file, as ActiGraph's GT3X-File-Format specifies."""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

# A record is this header (separator, type, timestamp, payload size), the payload and a checksum.
_RECORD_HEADER = struct.Struct("<BBIH")
_RECORD_SEPARATOR = 0x1E
_CHECKSUM_BYTES = 1
_VALID_RECORD_XOR = 0xFF
_MAX_RECORD_BYTES = _RECORD_HEADER.size + 0xFFFF + _CHECKSUM_BYTES
_PADDING = re.compile(rb"\0+")


class LogRecords(NamedTuple):
    """A batch of `R` valid records.

    Attributes:
        data: The bytes that contain the records.
        types: The type code of each record.
        times_s: The timestamp of each record, in seconds since 1970 on the device clock.
        offsets: The index in `data` of each record's payload.
        sizes: The size of each payload in bytes.
    """

    data: UInt8[np.ndarray, " bytes"]
    types: Int[np.ndarray, " R"]
    times_s: Int[np.ndarray, " R"]
    offsets: Int[np.ndarray, " R"]
    sizes: Int[np.ndarray, " R"]


def scan_log_records(
    log_file: IO[bytes], batch_bytes: int, start_s: int, lost_counts: Counter[str]
) -> Iterator[LogRecords]:
    """Find the valid records in a log, resynchronizing after corrupt bytes.

    Args:
        log_file: The open `log.bin`.
        batch_bytes: The number of bytes to read at a time.
        start_s: The start of the recording, in seconds since 1970.
        lost_counts: A counter to update. Each run of corrupt bytes counts as one record.

    Yields:
        Nonempty batches of records, in file order.
    """
    plausible_header = _compile_header_pattern(start_s)
    buffer = b""
    is_resynchronizing = False
    has_more = True
    while has_more:
        content = log_file.read(batch_bytes)
        has_more = bool(content)
        buffer += content
        data = np.frombuffer(buffer, np.uint8)
        prefix_xor = b"\0" + np.bitwise_xor.accumulate(data).tobytes()
        buffer_size = len(buffer)
        # A record that starts beyond this offset may continue in the next batch.
        scan_stop = buffer_size - (_MAX_RECORD_BYTES if has_more else _RECORD_HEADER.size)
        offset = 0
        records = []
        while offset < scan_stop:
            separator, record_type, time_s, size = _RECORD_HEADER.unpack_from(buffer, offset)
            payload_offset = offset + _RECORD_HEADER.size
            end = payload_offset + size + _CHECKSUM_BYTES
            if (
                separator == _RECORD_SEPARATOR
                and end <= buffer_size
                and prefix_xor[offset] ^ prefix_xor[end] == _VALID_RECORD_XOR
                and (not is_resynchronizing or plausible_header.match(buffer, offset))
            ):
                records.append((record_type, time_s, payload_offset, size))
                offset = end
                is_resynchronizing = False
            elif padding := _PADDING.match(buffer, offset):
                offset = padding.end()
            else:
                lost_counts["damaged records"] += not is_resynchronizing
                next_header = plausible_header.search(buffer, offset + 1)
                offset = next_header.start() if next_header else scan_stop
                is_resynchronizing = True
        buffer = buffer[offset:]
        if records:
            yield LogRecords(data, *np.array(records).T)
    lost_counts["damaged records"] += any(buffer) and not is_resynchronizing


def _compile_header_pattern(start_s: int) -> re.Pattern[bytes]:
    """Return a pattern for a record header whose timestamp is near `start_s`.

    A one-byte checksum alone is too weak to identify the first record after corrupt bytes. The
    pattern also checks the most significant byte of the timestamp, which changes every 194 days.
    """
    high_bytes = bytes((start_s // 2**24 + step) % 256 for step in range(-1, 3))
    return re.compile(rb"\x1e....[%b]" % re.escape(high_bytes), re.DOTALL)
