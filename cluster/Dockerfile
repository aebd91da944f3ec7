# An image for nodes and drivers. From the repository's root:
#   make wheel && docker build --file cluster/Dockerfile --tag kuaisim .
# PyPI's torch brings its own CUDA libraries, so on a GPU host it needs only `--gpus all`.
FROM python:3.11-slim-bookworm

# Ray's launcher copies files with rsync, and the head reaches its workers by ssh.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl openssh-client rsync \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/kuaisim
COPY constraints.txt ./
COPY cluster cluster
COPY dist dist
# The base image sets PYTHON_VERSION. Run every node from one build, so that they share it.
RUN KUAISIM_PYTHON=$PYTHON_VERSION PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    bash cluster/install.sh boto3 google-api-python-client

COPY cluster/profile.sh /etc/profile.d/kuaisim.sh
ENV PATH=/opt/kuaisim/venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
CMD ["kuaisim", "--help"]
