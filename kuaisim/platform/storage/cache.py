"""Work that is slow to repeat, kept in the user's cache for all their folders and experiments.

Nothing depends on it: an entry that is missing, damaged or cannot be written is made again.
"""

import hashlib
import re
from contextlib import suppress

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location, cache_folder
from kuaisim.core.seeding import digest

_MAX_BYTES = 64 * 2**20
"""The most that the entries of one kind may take. The oldest make room for a new one."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile("[0-9a-f]{64}")
"""The folder may be the user's own, so a file with any other name is left alone."""


class CacheEntry:
    """`key` is a JSON value with everything that decides the content."""

    def __init__(self, kind: str, key: object) -> None:
        self._kind = kind
        self._name = digest(key)

    def read(self) -> bytes | None:
        try:
            stored = (cache_folder() / self._kind / self._name).read_bytes()
        except (OSError, InputError):
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if hashlib.sha256(content).digest() == checksum else None

    def write(self, content: bytes) -> None:
        if _CHECKSUM_BYTES + len(content) > _MAX_BYTES:
            return
        with suppress(OSError, InputError):
            folder = cache_folder() / self._kind
            (Location.of(folder) / self._name).write(hashlib.sha256(content).digest(), content)
            entries = [file for file in folder.iterdir() if _ENTRY_NAME.fullmatch(file.name)]
            files = {file: file.stat() for file in entries}
            total = 0
            for file in sorted(files, key=lambda file: -files[file].st_mtime_ns):
                total += files[file].st_size
                if total > _MAX_BYTES:
                    file.unlink()
