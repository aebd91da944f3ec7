"""Writes the benchmark's published rows, experiments/benchmark/published.json.

    python benchmarks/publish.py [--data NAME=FOLDER] [storage=FOLDER ...]
    python docs/generate.py

It reuses what `kuaisim run experiments/benchmark/NAME.yaml` stored, and runs only what is missing.
Give it the same storage, resources and data as that command had.
"""

import argparse
import sys
from pathlib import Path

from kuaisim.cli.progress import TrialProgress
from kuaisim.core.errors import InputError
from kuaisim.extras.benchmark.results import FILE
from kuaisim.extras.benchmark.run import publish
from kuaisim.extras.benchmark.settings import load_settings

FOLDER = Path(__file__).parents[1] / "experiments" / "benchmark"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", action="append", default=[], metavar="NAME=FOLDER")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    arguments = parser.parse_intermixed_args()
    try:
        settings = load_settings(arguments.folder, arguments.overrides, arguments.data)
        publish(settings, TrialProgress).write(arguments.folder)
    except InputError as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {arguments.folder / FILE}")


if __name__ == "__main__":
    main()
