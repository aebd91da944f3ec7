"""Reading and writing files at a local path, or at a URI such as s3://bucket/folder."""

import errno
import os
import re
from _thread import start_new_thread
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Self, TypeVar
from urllib.parse import quote, unquote, urlsplit
from uuid import uuid4

from platformdirs import user_cache_dir
from pyarrow import ArrowInvalid, NativeFile, fs

from kuaisim.core.errors import InputError, first_line, refuse_credentials

PathLike = str | os.PathLike[str]
_PARTIAL = ".partial"
_MISTYPED = re.compile(r"[a-z0-9]{2,}:/(?!/)|file://(?!/)")
_RETRY_SECONDS = 10
"""How long a request to GCS is retried. Arrow's default is 15 minutes. S3's are tried 3 times."""
_GRACE_SECONDS = 2
"""How long an interrupted command waits for the request that is under way."""
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
"""The error numbers of a full disk, and of a user's full quota on it."""

T = TypeVar("T")


class StorageError(InputError, OSError):
    """A location cannot be read or written. The failure may be temporary."""


class DiskFullError(StorageError):
    """The disk, or the user's quota on it, has no space left."""


@dataclass(frozen=True)
class Location:
    """A file or folder, local or remote. Create one with `Location.of`.

    It holds only text, so a process that unpickles it uses that process's credentials.
    """

    path: str
    """The path as pyarrow's filesystem names it, without a scheme."""
    uri: str | None = None
    """The URI of this location or of a folder above it. It is None for a local path."""

    @classmethod
    def of(cls, given: "PathLike | Location") -> "Location":
        if isinstance(given, Location):
            return given
        text = os.fspath(given)
        refuse_credentials(text)
        if _MISTYPED.match(text):
            raise InputError(
                f"{text} is neither a path nor a URI. Write it as s3://bucket/folder, "
                "file:///folder or a plain path."
            )
        if text.startswith("file://"):
            return cls(unquote(urlsplit(text).path))
        if "://" in text:
            return cls(_open(text)[1], text)
        return cls(str(local_path(text)))

    def __truediv__(self, name: str) -> Self:
        return type(self)(Path(self.path, name).as_posix(), self.uri)

    def __str__(self) -> str:
        if self.uri is None:
            return self.path
        start, mark, options = self.uri.partition("?")
        below = self.path.removeprefix(_open(self.uri)[1].rstrip("/"))
        return f"{start.rstrip('/')}{quote(below)}{mark}{options}"

    @property
    def local(self) -> Path | None:
        return Path(self.path) if self.uri is None else None

    @property
    def is_temporary(self) -> bool:
        """Whether the path is inside a Ray job's temporary copy of its working directory."""
        return self.local is not None and "working_dir_files" in self.local.resolve().parts

    @property
    def is_link(self) -> bool:
        return self.local is not None and self.local.is_symlink()

    def resolve(self) -> Self:
        return self if self.local is None else type(self)(str(self.local.resolve()))

    def is_file(self) -> bool:
        return bool(self._call(_type) == fs.FileType.File)

    def exists(self) -> bool:
        return bool(self._call(_type) != fs.FileType.NotFound)

    def names(self) -> list[str]:
        """List the entries directly inside a folder. A missing folder has none."""
        return self._call(_names)

    def files(self) -> dict[str, int]:
        """Map the relative POSIX path of every file under a folder to its size in bytes."""
        found = self._call(partial(_list, recursive=True))
        return {name: info.size for name, info in found.items() if info.is_file}

    def read(self, most: int | None = None) -> bytes | None:
        """Return a file's content, or its first `most` bytes. Return None if it is missing."""
        return self._call(partial(_read, most=most))

    def write(self, *parts: bytes) -> None:
        """Replace a file atomically. A failed or interrupted write leaves no file behind."""
        self._call(partial(_write, parts=parts))

    def delete(self) -> None:
        """Delete a file, or a folder with its contents. A missing one is not an error.

        A symbolic link is deleted, and its target is left alone.
        """
        self._call(_delete)

    def delete_partials(self) -> None:
        """Delete the temporary files of killed writers. No other writer may be active here."""
        for name in self.names():
            if name.endswith(_PARTIAL):
                (self / name).delete()

    def check_persistent(self, hint: str) -> None:
        if self.is_temporary:
            raise InputError(
                f"{self.path} is in this job's temporary folder, from which nothing comes back. "
                + hint
            )

    def _call(self, operation: Callable[[fs.FileSystem, str], T]) -> T:
        try:
            if self.uri is None:
                return operation(fs.LocalFileSystem(), str(Path(self.path).absolute()))
            return _interruptibly(partial(operation, _open(self.uri)[0], self.path))
        except (OSError, ArrowInvalid) as error:
            if isinstance(error, OSError) and error.errno in NO_SPACE:
                raise DiskFullError(
                    f"cannot write {self} ({os.strerror(error.errno)}). Free some space there."
                ) from None
            hint = "the path and its permissions"
            if self.uri:
                hint = "the address and the credentials, and that this machine can reach it"
            raise StorageError(f"cannot use {self} ({first_line(error)}). Check {hint}.") from None


def local_path(path: PathLike) -> Path:
    if "://" in str(path):
        raise InputError(f"{path} is a URI, and a local path is needed here. Give a folder.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on ~nobody.


def cache_folder() -> Path:
    return local_path(os.environ.get("KUAISIM_CACHE") or user_cache_dir("kuaisim")).absolute()


def _type(filesystem: fs.FileSystem, path: str) -> fs.FileType:
    return filesystem.get_file_info(path).type


def _names(filesystem: fs.FileSystem, folder: str) -> list[str]:
    # On GCS, Arrow's listing of one level omits folders that have no marker object.
    found = _list(filesystem, folder, recursive=filesystem.type_name == "gcs")
    return list(dict.fromkeys(name.partition("/")[0] for name in found))


def _list(filesystem: fs.FileSystem, folder: str, recursive: bool) -> dict[str, fs.FileInfo]:
    selector = fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
    found = filesystem.get_file_info(selector)
    return {Path(info.path).relative_to(folder).as_posix(): info for info in found}


def _read(filesystem: fs.FileSystem, path: str, most: int | None) -> bytes | None:
    """Arrow asks an object store for a file's size and its content in separate requests.

    If the file is replaced in between, the read fails or is cut short, so it is repeated.
    """
    while True:
        before = _version(filesystem, path)
        if before is None:
            return None
        try:
            with _reader(filesystem, path) as stream:
                content = bytes(stream.read(most))
        except OSError:
            if _version(filesystem, path) == before:
                raise
        else:
            if filesystem.type_name == "local" or _version(filesystem, path) == before:
                return content


def _version(filesystem: fs.FileSystem, path: str) -> tuple[int, int | None] | None:
    info = filesystem.get_file_info(path)
    return (info.size, info.mtime_ns) if info.is_file else None


def _reader(filesystem: fs.FileSystem, path: str) -> NativeFile:
    if filesystem.type_name == "gcs":  # A seekable GCS file reports every failure as "closed".
        return filesystem.open_input_stream(path, compression=None)
    return filesystem.open_input_file(path)


def _write(filesystem: fs.FileSystem, path: str, parts: Sequence[bytes]) -> None:
    if filesystem.type_name in ("s3", "gcs"):  # Uploads to these stores are atomic.
        _upload(filesystem, path, parts)
        return
    target = Path(path)
    unfinished = target.with_name(f".{target.name}.{uuid4().hex[:8]}{_PARTIAL}")
    try:
        if filesystem.type_name == "local":
            target.parent.mkdir(parents=True, exist_ok=True)
            with unfinished.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(target)
        else:
            filesystem.create_dir(target.parent.as_posix())
            _upload(filesystem, str(unfinished), parts)
            filesystem.move(str(unfinished), path)
    except BaseException:
        with suppress(OSError):
            filesystem.delete_file(unfinished.as_posix())
        raise


def _upload(filesystem: fs.FileSystem, path: str, parts: Sequence[bytes]) -> None:
    with filesystem.open_output_stream(path, compression=None) as stream:
        stream.write(b"".join(parts))


def _delete(filesystem: fs.FileSystem, path: str) -> None:
    is_link = filesystem.type_name == "local" and Path(path).is_symlink()
    is_file = is_link or _type(filesystem, path) == fs.FileType.File
    with suppress(FileNotFoundError):
        try:
            if is_file:
                filesystem.delete_file(path)
            else:
                filesystem.delete_dir(path)
        except OSError:  # On GCS, Arrow raises a plain OSError for a missing folder.
            if _type(filesystem, path) != fs.FileType.NotFound:
                raise


def _interruptibly(request: Callable[[], T]) -> T:
    """Make a request in a thread, since Python handles no signal while Arrow waits for an answer.

    No signal reaches that thread either. Arrow cannot abort an upload, so an interrupted one would
    replace the object with an empty one.
    """
    results: list[T] = []
    errors: list[Exception] = []
    under_way = Lock()

    def make_request() -> None:
        try:
            results.append(request())
        except Exception as error:  # noqa: BLE001 - the calling thread raises it.
            errors.append(error)
        finally:
            under_way.release()

    under_way.acquire()
    start_new_thread(make_request, ())  # An interrupted Thread.start can raise RuntimeError.
    try:
        with under_way:
            pass
    except BaseException:  # An upload should end before the caller cleans up after it.
        under_way.acquire(timeout=_GRACE_SECONDS)
        raise
    if errors:
        raise errors[0]
    return results[0]


@cache
def _open(uri: str) -> tuple[fs.FileSystem, str]:
    limited = uri
    if uri.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in uri:
        separator = "&" if "?" in uri else "?"
        limited += f"{separator}retry_limit_seconds={_RETRY_SECONDS}"
    try:
        filesystem, path = _interruptibly(partial(fs.FileSystem.from_uri, limited))
    except (OSError, ValueError, NotImplementedError, ImportError) as error:
        raise StorageError(
            f"cannot use {uri} ({first_line(error)}). "
            "Give a local path, or a URI that pyarrow reads, such as s3://bucket/folder."
        ) from None
    return filesystem, path
