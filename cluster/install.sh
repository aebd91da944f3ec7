#!/usr/bin/env bash
# install.sh [PACKAGE...]: install the wheel from `make wheel` on this node, at the tested versions.
set -euo pipefail
cd "$(dirname "$0")/.."

wheel=$(ls -t dist/kuaisim-*.whl | head -n 1)
"${PYTHON:-python3}" -m venv venv
venv/bin/pip install --constraint constraints.txt "$wheel" "$@"
venv/bin/pip install --no-deps --force-reinstall "$wheel" # Its version may not have changed.
