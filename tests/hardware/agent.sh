#!/bin/sh
# Holds the agent against nvidia-smi and a real CUDA process, which takes 256 MiB and a context: agent.sh RESULTS_FOLDER
set -eu
here=$(cd "$(dirname "$0")" && pwd)
results=$1
mib=256
libraries=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

fail() {
    echo "error: $1" >&2
    exit 2
}

# Eleven steps and the process wait on the driver, so even one that hangs ends this part within five minutes.
limited() { timeout -s KILL 18 "$@"; }
ours() { limited "$here/lib/loader" --library-path "$libraries" "$@"; }

scratch=$(mktemp -d)
holder=
trap 'kill "$holder" 2>/dev/null || true; rm -r "$scratch"' EXIT
gzip -dc "$here/bin/vramshare-agent.gz" >"$scratch/vramshare-agent"

# Saves what nvidia-smi and the agent say, one just after the other.
ask() {
    fields=index,uuid,memory.total,memory.reserved,memory.used,mig.mode.current
    limited nvidia-smi --query-gpu="$fields,ecc.errors.uncorrected.volatile.total,name" \
        --format=csv,noheader,nounits >"$results/$1.cards.csv" || fail "nvidia-smi fails: $(cat "$results/$1.cards.csv")"
    limited nvidia-smi --query-compute-apps=gpu_uuid,pid,used_memory \
        --format=csv,noheader,nounits >"$results/$1.processes.csv" || fail "nvidia-smi cannot list processes"
    ours "$scratch/vramshare-agent" --print-cards >"$results/$1.agent.json" || echo "warning: the agent failed" >&2
}

limited nvidia-smi --query-gpu=driver_version --format=csv,noheader,nounits >"$results/driver.txt" || true
uname -srm >"$results/kernel.txt"
ask before

# The line that it prints comes through a pipe, so reading it waits until the memory is taken or the program has failed.
pipe=$scratch/taken
mkfifo "$pipe"
timeout -s KILL 100 "$here/lib/loader" --library-path "$libraries" "$here/bin/gpu-use" memory "$mib" --hold 120 \
    >"$pipe" 2>"$results/process.log" &
holder=$!
head -n 1 "$pipe" >"$results/process.json"
ask during

kill "$holder" 2>/dev/null || true
wait "$holder" 2>/dev/null || true
ask after

ours "$here/bin/compare-answers" "$results" | sed 's/^[A-Z]* /&agent /'
