"""Downloading the official archives into a cache."""

import hashlib
import os
import sys
import time
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import requests
from filelock import FileLock
from tqdm import tqdm

from kuaisim.core.credentials import without_credentials
from kuaisim.core.errors import InputError, first_line, unknown
from kuaisim.core.paths import DiskFullError, cache_folder
from kuaisim.core.temporary import reporting_full_disk


class Archive(NamedTuple):
    site: str
    file: str
    md5: str


_KUAIRAND = "https://zenodo.org/records/10439422/files"
_KUAIREC = "https://zenodo.org/records/18164998/files"
_MOVIELENS = "https://files.grouplens.org/datasets/movielens"
_JESTER = "https://eigentaste.berkeley.edu/dataset"
# KuaiRec's MD5 is the one that several of its users record. Jester's is that of the file in its
# site's repository, BerkeleyAutomation/Jester-Frontend.
ARCHIVES = {
    "kuairand-pure": Archive(_KUAIRAND, "KuaiRand-Pure.tar.gz", "0820331067a3784d9691136f772b35a7"),
    "kuairand-1k": Archive(_KUAIRAND, "KuaiRand-1K.tar.gz", "6b0b9c8222d67fcd4c676218edca3f1f"),
    "kuairand-27k": Archive(_KUAIRAND, "KuaiRand-27K.tar.gz", "3e3c799a24e2d23a4d2c757fbf9adf59"),
    "kuairec": Archive(_KUAIREC, "KuaiRec.zip", "261550d472c48eff4990fb13c0e5bcf7"),
    "ml-1m": Archive(_MOVIELENS, "ml-1m.zip", "c4d9eecfca2ab87c1945afe126590906"),
    "jester": Archive(_JESTER, "jester_dataset_1_1.zip", "54bc8726b59794f5a896a86f559a0aef"),
}
# Zenodo has at times blocked the default User-Agent of `requests`. A range counts the bytes as
# they are sent, so they must not be compressed.
_HEADERS = {"User-Agent": "kuaisim", "Accept-Encoding": "identity"}
_PAUSES = (1, 2, 4, 8, 15, 30)
"""The seconds before each new connection, for as long as a broken download gets no further."""


def download(name: str) -> Path:
    """Return the cached archive, after fetching it if it is missing or damaged."""
    if name.lower() not in ARCHIVES:
        raise unknown("data set", name, ARCHIVES)
    site, file, md5 = ARCHIVES[name.lower()]
    url = f"{(os.environ.get('KUAISIM_MIRROR') or site).rstrip('/')}/{file}"
    cache = cache_folder()
    archive = cache / file
    partial = cache / f"{file}.partial"
    if _is_whole(archive, md5):
        return archive

    by_hand = f"or put {file} in {cache} yourself."
    print(f"Downloading {without_credentials(url)}", file=sys.stderr)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with reporting_full_disk(cache), FileLock(cache / f".{file}.lock"):
            if _is_whole(archive, md5):  # Another command fetched it while this one waited.
                return archive
            if _fetch_checked(url, partial, md5):
                return partial.replace(archive)
    except DiskFullError as error:
        raise DiskFullError(f"{error} The same command then continues.") from None
    except OSError as error:  # The errors of `requests` are among these.
        again = "Repeat the command to continue" if _size(partial) else "Try again"
        raise InputError(
            f"cannot download {url} ({first_line(error)}). {again}, set KUAISIM_MIRROR, {by_hand}"
        ) from None
    raise InputError(
        f"what {url} gave is not the official archive: its checksum is wrong. "
        f"It was discarded. Try again, {by_hand}"
    )


def _fetch_checked(url: str, partial: Path, md5: str) -> bool:
    """Complete `partial` and return True, or delete it if the site's file has another checksum."""
    # The bytes of an earlier command may be damaged, or from a file that has since changed.
    attempts = 2 if _size(partial) else 1
    for _ in range(attempts):
        _fetch_reconnecting(url, partial)
        if _is_whole(partial, md5):
            return True
        partial.unlink()
    return False


def _fetch_reconnecting(url: str, partial: Path) -> None:
    """Fetch the rest of a file, and connect again whenever a download breaks off.

    A site that has sent nothing is not asked again, so that a wrong address fails at once.
    """
    furthest = _size(partial)
    pauses: list[float] = []
    while True:
        try:
            _fetch_rest(url, partial)
            return
        except requests.RequestException:
            if _size(partial) > furthest:
                furthest = _size(partial)
                pauses = list(_PAUSES)
            if not pauses:
                raise
            time.sleep(pauses.pop(0))


def _fetch_rest(url: str, partial: Path) -> None:
    start = _size(partial)
    headers = _HEADERS | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # Nothing is left to fetch.
        response.raise_for_status()
        rest = response.headers.get("Content-Length", "")
        if start and response.status_code != HTTPStatus.PARTIAL_CONTENT:
            # A network's sign-in page must not replace gigabytes.
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise requests.HTTPError("the answer is a web page")
            if rest.isdigit() and int(rest) < start:
                raise requests.HTTPError(f"the answer is shorter than {partial} already is")
            start = 0  # The site sends only whole files.
        total = start + int(rest) if rest.isdigit() else None
        with (
            partial.open("ab" if start else "wb") as file,
            tqdm(initial=start, total=total, unit="B", unit_scale=True) as bar,
        ):
            for chunk in response.iter_content(2**16):
                bar.update(file.write(chunk))


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _is_whole(file: Path, md5: str) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == md5
