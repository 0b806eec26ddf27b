#!/bin/sh
# Checks vramshare's agent against nvidia-smi and a real CUDA process: run.sh [RESULTS_FOLDER]
# It needs no network and no Kubernetes, and changes no setting of a card. The process takes 256 MiB and a context.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
results=${1:-results}
mib=256
libraries=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

fail() {
    echo "error: $1" >&2
    exit 2
}

# At most 20 steps wait on the driver, so even one that hangs ends the run within ten minutes.
limited() { timeout -s KILL 25 "$@"; }
ours() {
    program=$1
    shift
    limited "$here/lib/loader" --library-path "$libraries" "$here/bin/$program" "$@"
}

# Saves what nvidia-smi and the agent say, one just after the other.
ask() {
    fields=index,uuid,memory.total,memory.reserved,memory.used,mig.mode.current
    limited nvidia-smi --query-gpu="$fields,ecc.errors.uncorrected.volatile.total,name" \
        --format=csv,noheader,nounits >"$results/$1.cards.csv" || fail "nvidia-smi fails: $(cat "$results/$1.cards.csv")"
    limited nvidia-smi --query-compute-apps=gpu_uuid,pid,used_memory \
        --format=csv,noheader,nounits >"$results/$1.processes.csv" || fail "nvidia-smi cannot list processes"
    ours vramshare-agent --print-cards >"$results/$1.agent.json" || echo "warning: the agent failed" >&2
}

command -v nvidia-smi >/dev/null || fail "nvidia-smi is not on PATH; run this on a machine with NVIDIA's driver"
mkdir -p "$results"
limited nvidia-smi --query-gpu=driver_version --format=csv,noheader,nounits >"$results/driver.txt" || true
uname -srm >"$results/kernel.txt"
ask before

# The line that it prints comes through a pipe, so reading it waits until the memory is taken or the program has failed.
pipe=$(mktemp -d)/taken
mkfifo "$pipe"
timeout -s KILL 120 "$here/lib/loader" --library-path "$libraries" "$here/bin/gpu-use" memory "$mib" --hold 120 \
    >"$pipe" 2>"$results/process.log" &
holder=$!
trap 'kill "$holder" 2>/dev/null || true; rm -r "$(dirname "$pipe")"' EXIT
head -n 1 "$pipe" >"$results/process.json"
ask during

kill "$holder" 2>/dev/null || true
wait "$holder" 2>/dev/null || true
ask after

status=0
ours compare-answers "$results" >"$results/verdict.txt" || status=$?
cat "$results/verdict.txt"
echo "The answers are in $results"
exit "$status"
