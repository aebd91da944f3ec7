"""Reading and writing files at a local path, or at a URI such as s3://bucket/folder."""

import errno
import os
import re
from _thread import start_new_thread
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Self
from urllib.parse import quote, unquote, urlsplit
from uuid import uuid4

from pyarrow import ArrowInvalid, NativeFile, fs

from kuaisim.core.errors import InputError, first_line

PathLike = str | os.PathLike[str]
_PARTIAL = ".partial"
_MISTYPED = re.compile(r"[a-z0-9]{2,}:/(?!/)|file://(?!/)")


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
        if _MISTYPED.match(text):
            raise InputError(
                f"{text} is neither a path nor a URI. Write it as s3://bucket/folder, "
                "file:///folder or a plain path."
            )
        if text.startswith("file://"):
            return cls(unquote(urlsplit(text).path))
        return cls(_open(text)[1], text) if "://" in text else cls(str(local_path(text)))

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

    def resolve(self) -> Self:
        return self if self.local is None else type(self)(str(self.local.resolve()))

    def is_file(self) -> bool:
        with self._filesystem() as (filesystem, path):
            return bool(filesystem.get_file_info(path).type == fs.FileType.File)

    def exists(self) -> bool:
        with self._filesystem() as (filesystem, path):
            return bool(filesystem.get_file_info(path).type != fs.FileType.NotFound)

    def names(self) -> list[str]:
        """List the entries directly inside a folder. A missing folder has none."""
        with self._filesystem() as (filesystem, path):
            # On GCS, Arrow's listing of one level omits folders that have no marker object.
            found = _list(filesystem, path, recursive=filesystem.type_name == "gcs")
            return list(dict.fromkeys(name.partition("/")[0] for name in found))

    def files(self) -> dict[str, int]:
        """Map the relative POSIX path of every file under a folder to its size in bytes."""
        with self._filesystem() as (filesystem, path):
            found = _list(filesystem, path, recursive=True)
            return {name: info.size for name, info in found.items() if info.is_file}

    def read(self, most: int | None = None) -> bytes | None:
        """Return a file's content, or its first `most` bytes. Return None if it is missing."""
        with self._filesystem() as (filesystem, path):
            # Arrow asks an object store for a file's size and its content in separate requests.
            # If the file is replaced in between, the read fails or is cut short, so it is repeated.
            while before := _version(filesystem, path):
                try:
                    with _reader(filesystem, path) as stream:
                        content = bytes(stream.read(most))
                except OSError:
                    if _version(filesystem, path) == before:
                        raise
                else:
                    if self.uri is None or _version(filesystem, path) == before:
                        return content
            return None

    def write(self, *parts: bytes) -> None:
        """Replace a file atomically. A failed or interrupted write leaves no file behind."""
        with self._filesystem() as (filesystem, path):
            if filesystem.type_name in ("s3", "gcs"):  # Uploads to these stores are atomic.
                _upload(filesystem, path, b"".join(parts))
                return
            target = Path(path)
            partial = target.with_name(f".{target.name}.{uuid4().hex[:8]}{_PARTIAL}")
            try:
                if self.uri is None:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with partial.open("wb") as file:
                        file.writelines(parts)
                        file.flush()
                        os.fsync(file.fileno())
                    partial.replace(target)
                else:
                    filesystem.create_dir(target.parent.as_posix())
                    _upload(filesystem, str(partial), b"".join(parts))
                    filesystem.move(str(partial), path)
            except BaseException:
                with suppress(OSError):
                    filesystem.delete_file(partial.as_posix())
                raise

    def delete(self) -> None:
        """Delete a file, or a folder with its contents. A missing one is not an error."""
        is_file = self.is_file()
        with self._filesystem() as (filesystem, path), suppress(FileNotFoundError):
            try:
                (filesystem.delete_file if is_file else filesystem.delete_dir)(path)
            except OSError:  # On GCS, Arrow raises a plain OSError for a missing folder.
                if filesystem.get_file_info(path).type != fs.FileType.NotFound:
                    raise

    def delete_partials(self) -> None:
        """Delete the temporary files of killed writers. No other writer may be active here."""
        for name in self.names():
            if name.endswith(_PARTIAL):
                (self / name).delete()

    def download(self, folder: Path) -> None:
        for name in self.files():
            if (content := (self / name).read()) is not None:
                Location.of(folder / name).write(content)

    def check_persistent(self, hint: str) -> None:
        if self.is_temporary:
            raise InputError(
                f"{self.path} is in this job's temporary folder, from which nothing comes back. "
                + hint
            )

    @contextmanager
    def _filesystem(self) -> Iterator[tuple[fs.FileSystem, str]]:
        try:
            if self.uri is None:
                yield fs.LocalFileSystem(), str(Path(self.path).absolute())
            else:
                yield _open(self.uri)[0], self.path
        except (OSError, ArrowInvalid) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFullError(
                    f"cannot write {self} ({os.strerror(error.errno)}). Free some space there."
                ) from None
            hint = "the address and the credentials" if self.uri else "the path and its permissions"
            raise StorageError(f"cannot use {self} ({first_line(error)}). Check {hint}.") from None


def local_path(path: PathLike) -> Path:
    if "://" in str(path):
        raise InputError(f"{path} is a URI, and a local path is needed here. Give a folder.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on ~nobody.


def _list(filesystem: fs.FileSystem, folder: str, recursive: bool) -> dict[str, fs.FileInfo]:
    selector = fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
    found = filesystem.get_file_info(selector)
    return {Path(info.path).relative_to(folder).as_posix(): info for info in found}


def _version(filesystem: fs.FileSystem, path: str) -> tuple[int, int | None] | None:
    info = filesystem.get_file_info(path)
    return (info.size, info.mtime_ns) if info.is_file else None


def _reader(filesystem: fs.FileSystem, path: str) -> NativeFile:
    if filesystem.type_name == "gcs":  # A seekable GCS file reports every failure as "closed".
        return filesystem.open_input_stream(path, compression=None)
    return filesystem.open_input_file(path)


def _upload(filesystem: fs.FileSystem, path: str, content: bytes) -> None:
    """Write in a thread, because signals interrupt only the main one.

    Arrow cannot abort an upload, so an interrupted one would replace the object with an empty one.
    """
    errors: list[Exception] = []
    uploading = Lock()

    def upload() -> None:
        try:
            with filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(content)
        except Exception as error:  # noqa: BLE001 - the calling thread raises it.
            errors.append(error)
        finally:
            uploading.release()

    uploading.acquire()
    start_new_thread(upload, ())  # An interrupted Thread.start can raise RuntimeError instead.
    try:
        with uploading:
            if errors:
                raise errors[0]
    finally:
        with uploading:  # After an interrupt, the upload ends before the caller cleans up.
            pass


@cache
def _open(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
    except (OSError, ValueError, NotImplementedError, ImportError) as error:
        raise StorageError(
            f"cannot use {uri} ({first_line(error)}). "
            "Give a local path, or a URI that pyarrow reads, such as s3://bucket/folder."
        ) from None
    return filesystem, path
