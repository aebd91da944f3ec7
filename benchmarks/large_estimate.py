"""The time and memory of `estimate` on a large CSV log, with a table of scores for each user.

python benchmarks/large_estimate.py FOLDER [ROWS]
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import duckdb


def main(folder, rows=10_000_000):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    users = int(rows) // 50
    duckdb.sql(
        f"SELECT 'u' || hash(i) % {users} AS user_id, 'i' || hash(i, 1) % 5000 AS item_id, "
        "1700000000 + i // 10 AS timestamp, i % 3 AS position, 0.0002 AS propensity, "
        f"(hash(i, 2) % 10 = 0)::INT AS click FROM range({int(rows)}) t(i)"
    ).write_csv(str(folder / "log.csv"))
    duckdb.sql(
        "SELECT 'u' || i // 10 AS user_id, 'i' || i * 7 % 5000 AS item_id, i AS score "
        f"FROM range({10 * users}) t(i)"
    ).write_parquet(str(folder / "scores.parquet"))
    columns = "{position: position, propensity: propensity}"
    (folder / "log.yaml").write_text(f"log: log.csv\ncolumns: {columns}\nbehaviours: [click]")
    command = ["estimate", folder / "scores.parquet", "--log", folder / "log.yaml"]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "kuaisim", *command], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{time.perf_counter() - start:.0f} s, {used.ru_utime + used.ru_stime:.0f} CPU-s, "
        f"{used.ru_maxrss * 1024 / 1e9:.1f} GB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
