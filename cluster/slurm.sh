#!/usr/bin/env bash
# Run a kuaisim command on a Ray cluster that fills a Slurm allocation, and continue it after the
# time limit. See docs/how-to/clusters.md. With kuaisim's venv active:
#   sbatch --nodes=2 --mem=32G cluster/slurm.sh run experiments/session.yaml
# Options given to sbatch replace the ones below. Memory is not among them, because sbatch refuses
# a job that asks for it in two ways.
#SBATCH --job-name=kuaisim
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
# shellcheck disable=SC2317 # The nodes' functions are sent to them as text.
set -uo pipefail

START_SECONDS=600 # For every node to join. Imports from a shared disk can be slow.
STOP_SECONDS=45   # For the command to end, and then for Ray to end, before each is killed.

log() { echo "slurm.sh: $*" >&2; }
refuse() { log "$@"; exit 2; }
is_running() { kill -0 "$1" 2>/dev/null; }

# The path is short because Ray's sockets are inside it, and theirs may have only 107 bytes.
make_scratch() { mkdir -p "${RAY_TMPDIR:-/tmp}" && mktemp -d "${RAY_TMPDIR:-/tmp}/kuaisim.XXXXXX"; }

# The Ray Client server can neither be turned off nor take port 0. This range is below the ports
# that the system hands out.
free_port() {
  local port
  while port=$((20000 + RANDOM % 10000)); do
    grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6 || break
  done
  echo "$port"
}

# Ray asks the cloud metadata addresses where it runs, unless the home folder holds this file. The
# links keep the user's own files, such as the credentials for storage, where trials expect them.
link_home() {
  mkdir -p "$1" && echo 'provider: {type: local}' >"$1/ray_bootstrap_config.yaml" || return
  [[ -d $HOME ]] || return 0
  find "$HOME/" -mindepth 1 -maxdepth 1 ! -name ray_bootstrap_config.yaml -exec ln -st "$1" {} +
}

# run_node HEAD_NAME HEAD_SCRATCH: run Ray on this node until standard input closes. A worker reads
# the head's address from there. It prints one line, "ready", or else "failed".
run_node() {
  local cpus=$SLURM_CPUS_ON_NODE gpus=${SLURM_GPUS_ON_NODE:-0} scratch='' address ip ray input
  # With port 0 the system picks a free one, so jobs can share a node.
  local options=(--block --num-cpus="$cpus" --num-gpus="$gpus"
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
  trap 'rm -rf "$scratch"' TERM # After scancel, Slurm ends Ray and soon kills this shell.

  if [[ $SLURMD_NODENAME == "$1" ]]; then
    scratch=$2/head
    link_home "$scratch/home" || { echo failed; return 1; }
    export HOME=$scratch/home AUTOSCALER_METRIC_PORT=0 DASHBOARD_METRIC_PORT=0
    options+=(--head --port=0 --include-dashboard=false --ray-client-server-port="$(free_port)")
  else
    read -r address || return 0
    scratch=$(make_scratch) || { echo failed; return 1; }
    options+=(--address="$address")
  fi
  # Ray would pick the interface of the default route, which the other nodes may not reach.
  ip=$(getent ahostsv4 "$(uname -n)" | awk '$1 !~ /^127\./ { print $1; exit }')
  [[ -z $ip ]] || options+=(--node-ip-address="$ip")
  # Ray would give its object store 30% of the whole node's memory, and not of the job's.
  local megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cpus))}
  ((megabytes == 0)) || export RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=$((megabytes * 300000))
  ulimit -n "$(ulimit -Hn)"

  ray start "${options[@]}" --temp-dir="$scratch" </dev/null >"$scratch/start.log" 2>&1 &
  ray=$!
  cat <&0 >/dev/null &
  input=$!
  while is_running "$ray" && is_running "$input" && [[ ! -s $scratch/ray_current_cluster ]]; do
    sleep 1
  done
  if [[ -s $scratch/ray_current_cluster ]]; then
    log "$SLURMD_NODENAME has joined with $cpus CPUs and $gpus GPUs."
    echo ready
    wait -n
  else
    echo failed
  fi

  if ! is_running "$ray" && is_running "$input"; then
    log "Ray has ended on $SLURMD_NODENAME. Its log ends with:"
    tail -n 30 "$scratch/start.log" >&2
  fi
  kill "$ray" "$input" 2>/dev/null
  wait
  rm -rf "$scratch"
}

# This is every node's standard input: the head's address, and then nothing until Ray should end.
direct_nodes() {
  local address=$scratch/head/ray_current_cluster
  while [[ ! -e $scratch/stop && ! -s $address ]]; do sleep 1; done
  [[ -e $scratch/stop ]] || printf '%s\n' "$(<"$address")"
  while [[ ! -e $scratch/stop && -d $scratch ]]; do sleep 1; done
}

start_ray() {
  local code deadline=$((SECONDS + START_SECONDS))
  code="$(declare -f log is_running make_scratch free_port link_home run_node); run_node \"\$@\""
  : >"$scratch/nodes"
  # One task on each node gets all that the job has there, however the job was divided into tasks.
  env -u SLURM_CPUS_PER_TASK -u SRUN_CPUS_PER_TASK -u SLURM_GPUS_PER_TASK -u SLURM_TRES_PER_TASK \
    srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    --whole --cpu-bind=none --mpi=none --export=ALL --kill-on-bad-exit=0 --wait=0 --job-name=ray \
    ${SLURM_GPUS_PER_TASK:+"--gpus-per-node=$SLURM_GPUS_ON_NODE"} \
    bash -c "$code" ray "$SLURMD_NODENAME" "$scratch" < <(direct_nodes) >"$scratch/nodes" &
  nodes=$!
  until (($(grep -cx ready "$scratch/nodes") == SLURM_JOB_NUM_NODES)); do
    if [[ -n $signal ]] || ((SECONDS > deadline)); then return 1; fi
    if ! is_running "$nodes" || grep -qx failed "$scratch/nodes"; then return 1; fi
    sleep 1
  done
}

stop_ray() {
  [[ -d $scratch ]] || return 0
  touch "$scratch/stop"
  [[ -z $nodes ]] || wait_for "$nodes" "$STOP_SECONDS" || kill "$nodes"
  rm -rf "$scratch"
}

# wait_for PID SECONDS: succeed if the process ends in that time.
wait_for() {
  local deadline=$((SECONDS + $2))
  while is_running "$1"; do
    ((SECONDS < deadline)) || return 1
    sleep 1
  done
}

run_command() {
  set -m # Without job control, a command in the background ignores interrupts.
  kuaisim "$@" </dev/null &
  local driver=$!
  set +m
  while is_running "$driver" && [[ -z $signal ]]; do sleep 1; done
  if is_running "$driver"; then
    was_interrupted=true
    kill -INT "$driver"
    wait_for "$driver" "$STOP_SECONDS" || kill -KILL "$driver"
  fi
  wait "$driver"
}

(($#)) || refuse "give a kuaisim command, as in: sbatch cluster/slurm.sh run experiments/session.yaml"
[[ -n ${SLURM_JOB_ID:-} && -n ${SLURMD_NODENAME:-} ]] || refuse "submit this script with sbatch."
restarts=${SLURM_RESTART_COUNT:-0} max_requeues=${KUAISIM_MAX_REQUEUES:-20}
[[ $max_requeues =~ ^(0|[1-9][0-9]*)$ ]] ||
  refuse "KUAISIM_MAX_REQUEUES must be a whole number, but it is $max_requeues."
for program in kuaisim ray; do
  command -v "$program" >/dev/null ||
    refuse "$program is not on the PATH. Activate kuaisim's venv before you call sbatch."
done

arguments=()
for argument; do
  if [[ $argument == --rerun ]] && ((restarts > 0)); then
    log "Leaving out --rerun, which would discard this job's earlier work."
  else
    arguments+=("$argument")
  fi
done

# The token travels in the environment, since other users can read a command line.
RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
unset RAY_ADDRESS

signal='' nodes='' was_interrupted=false
trap 'signal=${signal:-USR1}' USR1
trap 'signal=TERM STOP_SECONDS=5' TERM # Slurm usually kills a job 30 seconds after this.
scratch=$(make_scratch) || refuse "set RAY_TMPDIR to a folder that you can write to on each node."
trap stop_ray EXIT
((${#scratch} <= 38)) || refuse "RAY_TMPDIR may have 23 characters at most, since Ray's sockets go in it."

if ! start_ray; then
  log "Ray did not start on every node."
  [[ $signal != USR1 ]] || log "The time limit came first. Raise --time."
  exit 1
fi
RAY_ADDRESS=$(<"$scratch/head/ray_current_cluster")
export RAY_ADDRESS
log "Ray is at $RAY_ADDRESS. This is start $((restarts + 1)) of job $SLURM_JOB_ID."

run_command "${arguments[@]}"
status=$?
stop_ray

# Only the time limit leads to a requeue. A command that fails by itself would fail again.
if [[ $signal == USR1 ]] && $was_interrupted && ((status != 0)); then
  if ((restarts >= max_requeues)); then
    log "The time limit is near, and KUAISIM_MAX_REQUEUES=$max_requeues is used up." \
      "Submit the same command to continue."
  else
    log "The time limit is near, so the job goes back into the queue."
    scontrol requeue "$SLURM_JOB_ID" || log "Slurm refused. Submit the same command to continue."
  fi
fi
exit "$status"
