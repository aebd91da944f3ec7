"""Time and peak memory on synthetic logs of KuaiRand-Pure's size and beyond. Use a quiet machine.

python benchmarks/large_logs.py FOLDER
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from kuaisim.data.load import read_log
from kuaisim.data.prepare import prepare
from kuaisim.data.readers.rows import SizeLimits
from kuaisim.data.synthetic import SyntheticLog
from kuaisim.simulator.fit import fit_dataset

PURE = SyntheticLog(users=25_000, items=7_500, days=28)
TENFOLD = SyntheticLog(users=250_000, items=100_000, days=28)


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"


def read(folder, cut):
    start = time.perf_counter()
    dataset = prepare(read_log(folder, cut))
    sizes = f"{len(dataset.rows):,} rows and {len(dataset.item_ids):,} items"
    print(f"{folder.name}, {cut}: {sizes} read in {time.perf_counter() - start:.1f} s, {peak()}")
    return dataset


def read_a_part(folder):
    read(folder, SizeLimits(max_users=10_000))


def read_and_fit(folder):
    dataset = read(folder, SizeLimits())
    start = time.perf_counter()
    fit_dataset(dataset).save(f"{folder}-simulator")
    print(f"  the fit takes {time.perf_counter() - start:.0f} s, {peak()}")


def alone(work, *arguments):
    """In a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(work, *arguments).result()


if __name__ == "__main__":
    for name, log in {"pure": PURE, "tenfold": TENFOLD}.items():
        alone(log.write, Path(sys.argv[1], name))
        alone(read_and_fit, Path(sys.argv[1], name))
    alone(read_a_part, Path(sys.argv[1], "tenfold"))
