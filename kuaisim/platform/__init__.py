"""Runs experiments here or on Ray, stores their results, and logs them to MLflow.

Start with `execution/run.py`. It takes an experiment from `config`, trains on a `cluster`, writes
to `storage` and logs through `tracking`. `sweeps` and `housekeeping` build on those.
"""

import os

# MLflow reads these as it is imported. The tracker does its own retrying: with MLflow's, a server
# that is down blocks one call for four minutes.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
# A pooled connection would still have a SQLite file open after its folder was renamed.
os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
