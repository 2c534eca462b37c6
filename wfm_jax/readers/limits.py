"""Resource limits, far above real use, that reject a malicious or corrupt file within seconds."""

import gzip
import io
import zipfile
from typing import IO, Any

from wfm_jax.core.errors import InputError

CHUNK_SAMPLES = 2**20
"""The approximate number of samples of one channel that a reader yields at a time."""
MAX_COMPRESSION_RATIO = 200
RATIO_EXEMPT_BYTES = 2**25
"""Up to this decompressed size, any compression ratio is allowed."""
MAX_ZIP_MEMBERS = 100_000
MAX_NESTING_DEPTH = 32
"""The maximum depth of directories, and of XML or JSON elements."""
MAX_CHANNELS = 1024
YEAR_RANGE = (1900, 2250)
"""The earliest and the latest year of a valid timestamp."""
MAX_SPAN_YEARS = 30
"""The maximum time span of one subject's data in one file."""


def open_zip(file: Any, source_name: object = None) -> zipfile.ZipFile:
    """Open a zip archive after checking it against the limits.

    `zipfile` never reads past a member's declared size, so it is enough to check those sizes.

    Args:
        file: A path or a binary file object.
        source_name: The name to use in error messages. The default is `file`.

    Returns:
        The open archive, which the caller must close.

    Raises:
        InputError: If the archive is corrupt, has too many members or is compressed too highly.
    """
    source_name = source_name or file
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(
            f"{source_name} is empty, corrupt or truncated ({error}). Copy it again."
        ) from None
    members = archive.infolist()
    try:
        if len(members) > MAX_ZIP_MEMBERS:
            raise InputError(
                f"{source_name} contains more than {MAX_ZIP_MEMBERS:,} files. Extract it first."
            )
        assert archive.fp
        # Members may overlap, so the sum of their compressed sizes can exceed the file's size.
        compressed_bytes = archive.fp.seek(0, io.SEEK_END)
        decompressed_bytes = sum(member.file_size for member in members)
        _check_compression_ratio(source_name, decompressed_bytes, compressed_bytes)
    except InputError:
        archive.close()
        raise
    return archive


def open_decompressed(file: IO[bytes], name: object) -> Any:
    """Return a stream that decompresses `file` if `name` ends with `.gz`, and otherwise `file`.

    Reading the stream raises InputError once the compression ratio exceeds the limit.
    """
    return _LimitedGzipFile(file, name) if str(name).lower().endswith(".gz") else file


class _LimitedGzipFile(gzip.GzipFile):
    """A gzip reader that checks the compression ratio after every read."""

    def __init__(self, compressed_file: IO[bytes], source_name: object) -> None:
        super().__init__(fileobj=compressed_file, mode="rb")
        self._compressed_file = compressed_file
        self._source_name = source_name

    def read(self, size: int | None = -1) -> bytes:
        content = super().read(size)
        self._check_ratio()
        return content

    def read1(self, size: int = -1) -> bytes:
        content = super().read1(size)
        self._check_ratio()
        return content

    def _check_ratio(self) -> None:
        _check_compression_ratio(self._source_name, self.tell(), self._compressed_file.tell())


def _check_compression_ratio(
    source_name: object, decompressed_bytes: int, compressed_bytes: int
) -> None:
    if decompressed_bytes > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise InputError(
            f"{source_name} expands more than {MAX_COMPRESSION_RATIO} times when decompressed, "
            "which no real recording does. If you trust the file, extract it first."
        )
