"""Downloading the official archives into a cache."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

import pooch

from kuaisim.core.errors import InputError, first_line, unknown
from kuaisim.core.paths import local_path


class Archive(NamedTuple):
    site: str
    file: str
    md5: str


_KUAIRAND = "https://zenodo.org/records/10439422/files"
_KUAIREC = "https://zenodo.org/records/18164998/files"
_MOVIELENS = "https://files.grouplens.org/datasets/movielens"
ARCHIVES = {
    "kuairand-pure": Archive(_KUAIRAND, "KuaiRand-Pure.tar.gz", "0820331067a3784d9691136f772b35a7"),
    "kuairand-1k": Archive(_KUAIRAND, "KuaiRand-1K.tar.gz", "6b0b9c8222d67fcd4c676218edca3f1f"),
    "kuairand-27k": Archive(_KUAIRAND, "KuaiRand-27K.tar.gz", "3e3c799a24e2d23a4d2c757fbf9adf59"),
    "kuairec": Archive(_KUAIREC, "KuaiRec.zip", "261550d472c48eff4990fb13c0e5bcf7"),
    "ml-1m": Archive(_MOVIELENS, "ml-1m.zip", "c4d9eecfca2ab87c1945afe126590906"),
}
# Zenodo has at times blocked the default User-Agent of `requests`.
_HEADERS = {"User-Agent": "kuaisim"}


def download(name: str) -> Path:
    """Return the cached archive, after fetching it if it is missing or damaged."""
    if name.lower() not in ARCHIVES:
        raise unknown("data set", name, ARCHIVES)
    site, file, md5 = ARCHIVES[name.lower()]
    url = f"{(os.environ.get('KUAISIM_MIRROR') or site).rstrip('/')}/{file}"
    cache = local_path(os.environ.get("KUAISIM_CACHE") or pooch.os_cache("kuaisim")).absolute()
    by_hand = f"or put {file} in {cache} yourself."

    def fetch(url: str, partial: str, _: object) -> None:
        """Download to a temporary file. pooch verifies its checksum and moves it to the cache."""
        print(f"Downloading {url}", file=sys.stderr)
        get = pooch.HTTPDownloader(progressbar=True, chunk_size=2**20, timeout=60, headers=_HEADERS)
        get(url, partial, None)

    pooch.get_logger().setLevel("ERROR")
    try:
        return Path(pooch.retrieve(url, f"md5:{md5}", file, cache, downloader=fetch))
    except OSError as error:  # The errors of `requests` are among these.
        raise InputError(
            f"cannot download {url} ({first_line(error)}). Try again, set KUAISIM_MIRROR, {by_hand}"
        ) from None
    except ValueError:
        raise InputError(
            f"what {url} gave is not the official archive: its checksum is wrong. "
            f"It was discarded. Try again, {by_hand}"
        ) from None
