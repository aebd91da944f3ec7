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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
from torch import Tensor

from kuaisim.determinism import digest
from kuaisim.errors import InputError

MANIFEST = "manifest.json"
_OUR_FILE = re.compile(r"\w+-[0-9a-f]{12}\.(safetensors|parquet)|\.[\w.-]+\.partial")

Part = pd.DataFrame | Mapping[str, Tensor]


@dataclass(frozen=True)
class Bundle:
    """A folder's content, in memory."""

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


@dataclass(frozen=True)
class Format:
    """One kind of stored folder."""

    kind: str
    version: int
    remake: str
    """The command that makes a new one, for error messages."""

    def pack(self, about: Mapping[str, Any], parts: Mapping[str, Part]) -> Bundle:
        contents, files = {}, {}
        for name, part in parts.items():
            contents[name], suffix = _encode(part)
            sha256 = _sha256(contents[name])
            files[name] = {"file": f"{name}-{sha256[:12]}.{suffix}", "sha256": sha256}
        body = {"format": self._name, "version": self.version, "about": about, "files": files}
        return Bundle(json.loads(json.dumps({**body, "checksum": digest(body)})), contents)

    def write(self, folder: Path, bundle: Bundle) -> None:
        self.check_writable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        files = {name: entry["file"] for name, entry in bundle.manifest["files"].items()}
        for name, file in files.items():
            write_atomically(folder / file, bundle.parts[name])
        write_atomically(folder / MANIFEST, json.dumps(bundle.manifest, indent=2).encode())
        for path in folder.iterdir():
            if _OUR_FILE.fullmatch(path.name) and path.name not in files.values():
                path.unlink()

    def check_writable(self, folder: Path) -> None:
        """Refuse a place where writing would fail, or would mix with or replace other things."""
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is not a folder that can be written to. Choose another.")
        if nearest != folder:
            return
        manifest = _parse_manifest(folder)
        names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
        ours = {name for name in names if _OUR_FILE.fullmatch(name)}
        if manifest is not None:
            free = manifest.get("format") == self._name
        else:
            free = not names or (bool(ours) and names <= ours | {MANIFEST})
        if not free:
            raise InputError(
                f"{folder} holds something other than a {self.kind}. Choose a new or empty folder."
            )

    def read(self, folder: Path) -> Bundle:
        manifest = self._manifest(folder)
        parts = {}
        for name, entry in manifest["files"].items():
            path = folder / Path(entry["file"]).name
            if not path.is_file():
                raise self._damaged(folder, f"{path.name} is missing")
            parts[name] = path.read_bytes()
            if _sha256(parts[name]) != entry["sha256"]:
                raise self._damaged(folder, f"{path.name} does not match its checksum")
        return Bundle(manifest, parts)

    @property
    def _name(self) -> str:
        return f"kuaisim-{self.kind}"

    def _manifest(self, folder: Path) -> dict[str, Any]:
        if not (folder / MANIFEST).is_file():
            cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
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

    def _damaged(self, folder: Path, cause: str) -> InputError:
        return InputError(
            f"the {self.kind} in {folder} is damaged: {cause}. "
            f"Copy it again, or make it anew with `{self.remake}`."
        )


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user typed it."""
    if "://" in str(path):
        raise InputError(f"{path} is a URI, and only local paths are supported. Give a folder.")
    return Path(path).expanduser()


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file so that a reader finds the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)


def _encode(part: Part) -> tuple[bytes, str]:
    if isinstance(part, pd.DataFrame):
        return part.to_parquet(index=False), "parquet"
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in part.items()}
    return safetensors.torch.save(tensors), "safetensors"


def _parse_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) else None


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
