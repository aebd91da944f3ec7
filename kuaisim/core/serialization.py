"""The folder in which a simulator or a policy is stored: safetensors, Parquet and a manifest.

Each file is named after its content and the manifest is replaced last, in one rename. So writing
over a folder never touches what its present manifest lists, and a write that is interrupted at
any point leaves the old content or the new.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import safetensors.torch
from torch import Tensor

from kuaisim.core.errors import InputError
from kuaisim.core.paths import Location, PathLike, StorageError
from kuaisim.core.seeding import digest

MANIFEST = "manifest.json"
PAGE = "fidelity.html"
"""The report page describes the folder's content, so overwriting the folder removes it."""
_OUR_FILE = re.compile(
    rf"\w+-[0-9a-f]{{12}}\.(safetensors|parquet)|\.[\w.-]+\.partial|{re.escape(PAGE)}"
)


class Encoded(NamedTuple):
    """A part as it is stored."""

    content: bytes
    suffix: str


Part = pd.DataFrame | Mapping[str, Tensor] | Encoded


@dataclass(frozen=True)
class Bundle:
    """The content of such a folder, in memory."""

    manifest: dict[str, Any]
    parts: dict[str, bytes]

    @property
    def about(self) -> dict[str, Any]:
        return dict(self.manifest["about"])

    @property
    def checksum(self) -> str:
        return str(self.manifest["checksum"])

    def table(self, name: str) -> pd.DataFrame:
        return pd.read_parquet(io.BytesIO(self.parts[name]))

    def tensors(self, name: str) -> dict[str, Tensor]:
        return safetensors.torch.load(self.parts[name])

    def encoded(self, name: str) -> Encoded:
        """Return a part that another bundle can share, without decoding or copying it."""
        return Encoded(self.parts[name], self.manifest["files"][name]["file"].rpartition(".")[2])


@dataclass(frozen=True)
class Format:
    """One kind of stored folder. It reads this version and every earlier one."""

    kind: str
    version: int
    remake: str
    """The command that makes a new one, for error messages."""

    def pack(self, about: Mapping[str, Any], parts: Mapping[str, Part]) -> Bundle:
        contents = {}
        files = {}
        for name, part in parts.items():
            contents[name], suffix = _encode(part)
            sha256 = hashlib.sha256(contents[name]).hexdigest()
            files[name] = {"file": f"{name}-{sha256[:12]}.{suffix}", "sha256": sha256}
        body = {"format": self._name, "version": self.version, "about": about, "files": files}
        return Bundle(json.loads(json.dumps({**body, "checksum": digest(body)})), contents)

    def write(self, folder: PathLike | Location, bundle: Bundle) -> None:
        folder = Location.of(folder)
        self.check_writable(folder)
        files = {name: entry["file"] for name, entry in bundle.manifest["files"].items()}
        added = set(files.values()) - set(folder.names())
        try:
            for name, file in files.items():
                (folder / file).write(bundle.parts[name])
            (folder / MANIFEST).write(json.dumps(bundle.manifest, indent=2).encode())
        except BaseException:  # Delete the new files, unless the new manifest is already in place.
            with suppress(StorageError):
                if _parse_manifest(folder) != bundle.manifest:
                    for file in added:
                        (folder / file).delete()
            raise
        for name in folder.names():
            if _OUR_FILE.fullmatch(name) and name not in files.values():
                (folder / name).delete()

    def check_writable(self, folder: Location) -> None:
        """Refuse a folder that cannot be written to, or that holds unrelated files."""
        local = folder.local
        if local:
            nearest = next(path for path in (local, *local.absolute().parents) if path.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise InputError(
                    f"{nearest} is not a folder that can be written to. Choose another."
                )
        manifest = _parse_manifest(folder)
        names = {name for name in folder.names() if not name.startswith(".")}
        ours = {name for name in names if _OUR_FILE.fullmatch(name)}
        if manifest is not None:
            writable = manifest.get("format") == self._name
        else:
            writable = not names or (bool(ours) and names <= ours | {MANIFEST})
        if not writable:
            raise InputError(
                f"{folder} holds something other than a {self.kind}. Choose a new or empty folder."
            )

    def read(self, folder: PathLike | Location) -> Bundle:
        folder = Location.of(folder)
        manifest = self.manifest(folder)
        parts = {}
        for name, entry in manifest["files"].items():
            file = Path(entry["file"]).name
            content = (folder / file).read()
            if content is None:
                raise self._damaged(folder, f"{file} is missing")
            if hashlib.sha256(content).hexdigest() != entry["sha256"]:
                raise self._damaged(folder, f"{file} does not match its checksum")
            parts[name] = content
        return Bundle(manifest, parts)

    @property
    def _name(self) -> str:
        return f"kuaisim-{self.kind}"

    def manifest(self, folder: Location) -> dict[str, Any]:
        """Read and verify the manifest alone."""
        if not (folder / MANIFEST).is_file():
            cause = f"it has no {MANIFEST}" if folder.exists() else "there is no such folder"
            if folder.is_temporary:
                cause += ", and a job's upload skips what .gitignore and .rayignore name"
            raise InputError(
                f"{folder} is not a {self.kind}: {cause}. "
                f"Check the path, or make one with `{self.remake}`."
            )
        manifest = _parse_manifest(folder)
        if manifest is None:
            raise self._damaged(folder, f"{MANIFEST} is not valid JSON")
        if manifest.get("format") != self._name:
            raise InputError(
                f"{folder} is not a {self.kind}: its format is {manifest.get('format')!r}. "
                f"Give a folder written by `{self.remake}`."
            )
        version = manifest.get("version")
        if isinstance(version, int) and version > self.version:
            raise InputError(
                f"{folder} has format {self._name} version {version}, and this kuaisim reads up "
                f"to version {self.version}. Upgrade kuaisim."
            )
        body = {key: value for key, value in manifest.items() if key != "checksum"}
        if manifest.get("checksum") != digest(body):
            raise self._damaged(folder, f"{MANIFEST} does not match its checksum")
        return manifest

    def _damaged(self, folder: Location, cause: str) -> InputError:
        return InputError(
            f"the {self.kind} in {folder} is damaged: {cause}. "
            f"Copy it again, or make it anew with `{self.remake}`."
        )


def _encode(part: Part) -> tuple[bytes, str]:
    if isinstance(part, Encoded):
        return part
    if isinstance(part, pd.DataFrame):
        return part.to_parquet(index=False), "parquet"
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in part.items()}
    return safetensors.torch.save(tensors), "safetensors"


def _parse_manifest(folder: Location) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read() or b"")
    except (json.JSONDecodeError, UnicodeDecodeError):
        return None
    return manifest if isinstance(manifest, dict) else None
