#!/usr/bin/env bash
# mlflow.sh [FOLDER]: start the shared MLflow server in the background, with its data in FOLDER.
# It has no login, so it listens on 127.0.0.1. Only drivers use it, and they run on the head too.
set -euo pipefail
mkdir -p "${1:-$HOME/mlflow}"
cd "${1:-$HOME/mlflow}"

export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false MLFLOW_DISABLE_TELEMETRY=true
setsid nohup mlflow server --host 127.0.0.1 --port 5000 --workers 1 \
  --backend-store-uri "sqlite:///$PWD/mlflow.db" --artifacts-destination "$PWD/artifacts" \
  </dev/null >>server.log 2>&1 &
until curl --silent --fail http://127.0.0.1:5000/health >/dev/null; do
  kill -0 $! 2>/dev/null || { tail server.log >&2; exit 1; }
  sleep 1
done
echo "MLflow is serving $PWD on 127.0.0.1:5000"
