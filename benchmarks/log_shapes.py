"""Time and peak memory of reading each shape of log from CSV, with text ids. Use a quiet machine.

python benchmarks/log_shapes.py FOLDER [ROWS]...
"""

import sys
import time
from pathlib import Path

import duckdb
from large_logs import alone, peak

from kuaisim.data.load import LoadSettings

_USER = "'u' || hash(n, 1) % (total // 50)"
_ITEM = "'sku-' || hash(n, 2) % 50000"
_TIME = "to_timestamp(1700000000 + hash(n, 3) % 2500000 + late)::TIMESTAMP"
_IDS = f"{_USER} AS user_id, {_TIME} AS timestamp"
SHAPES = {
    "impressions": (
        f"SELECT {_IDS}, {_ITEM} AS item_id, (hash(n, 4) % 10 = 0)::INT AS click "
        "FROM (SELECT range AS n, 0 AS late, total FROM rows)",
        {"behaviours": "click"},
    ),
    "events": (
        f"SELECT {_IDS}, {_ITEM} AS item_id, if(late = 0, 'impression', 'click') AS event FROM "
        "(SELECT if(range % 10 = 9, 5, 0) AS late, range - late // 5 AS n, total FROM rows)",
        {"behaviours": {"click": "event == click"}},
    ),
    "slates": (
        f"SELECT {_IDS}, list_transform(range(n, n + 10), lambda n: {_ITEM}) AS item_id, "
        f"[{_ITEM}] AS click FROM (SELECT range AS n, 0 AS late, total FROM rows WHERE n % 10 = 0)",
        {"behaviours": "click"},
    ),
    "positives": (
        f"SELECT {_IDS}, {_ITEM} AS item_id, hash(n, 4) % 1000 / 10 AS price "
        "FROM (SELECT range AS n, 0 AS late, total FROM rows)",
        {"amounts": "price"},
    ),
}


def write(file, shape, total):
    rows = f"WITH rows AS (SELECT range, {total} AS total FROM range({total})) "
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.sql(rows + SHAPES[shape][0]).write_csv(str(file))


def read(file, shape, total):
    start = time.perf_counter()
    cpu = time.process_time()
    kept = len(LoadSettings().dataset(file, {"rows": shape, **SHAPES[shape][1]}).rows)
    times = f"{time.perf_counter() - start:.0f} s ({time.process_time() - cpu:.0f} s of CPU)"
    print(f"{shape}: {total:,} rows, {kept:,} kept, {times}, {peak()}", flush=True)


if __name__ == "__main__":
    for total in map(int, sys.argv[2:] or (1_000_000, 10_000_000)):
        for shape in SHAPES:
            file = Path(sys.argv[1], f"{shape}.csv")
            alone(write, file, shape, total)
            alone(read, file, shape, total)
            file.unlink()
