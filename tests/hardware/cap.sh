#!/bin/sh
# The memory cap, with our own programs: cap.sh RESULTS_FOLDER [managed]
set -eu
here=$(cd "$(dirname "$0")" && pwd)
results=$1 part=${2:-cap} card=$CUDA_VISIBLE_DEVICES
libraries=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cp "$here/lib/libvramshare_preload.so" "$folder"
cap=$folder/libvramshare_preload.so
trace=$here/lib/libioctl_trace.so
overhead=0

# Starts afresh with a share of so many MiB.
share() {
    printf 'container 0\noverhead %s\n%s %s %s\n' "$overhead" "$card" $(($1 << 20)) $(($1 << 20)) >"$folder/limits"
    rm -f "$folder/usage"
    head -c 1048576 /dev/zero >"$folder/usage"
}
# Runs a command with these libraries preloaded, for a minute at most.
preloading() {
    preloads=$1
    shift
    timeout -s KILL 60 env LD_PRELOAD="$preloads ${LD_PRELOAD:-}" "$@"
}
ours() {
    program=$1
    shift
    preloading "$cap $trace" "$here/lib/loader" --library-path "$libraries" "$here/bin/$program" "$@"
}
# Runs a check, and prints its verdict with the last thing that it said.
check() {
    name=$1
    shift
    IOCTL_TRACE=$results/$part.$name.trace "$@" >"$results/$part.$name.log" 2>&1 && verdict=PASS || verdict=FAIL
    echo "$verdict $part $name: $(tail -n 1 "$results/$part.$name.log")"
}
is_refused() {
    ours gpu-use memory "$1" && return 1
    [ $? = 2 ]
}

# The probe loads the library into its own copies. What it measured counts even if a later step fails.
proof() {
    preloading '' "$here/lib/loader" --library-path "$libraries" "$here/bin/vramshare-probe" "$folder" \
        libcuda.so.1 libnvidia-ml.so.1 >"$results/proof.json" || true
    overhead=$(sed -n 's/.*"overhead":\([0-9]*\).*/\1/p' "$results/proof.json")
    uncharged=$(sed -n 's/.*"uncharged":\([0-9]*\).*/\1/p' "$results/proof.json")
    overhead=${overhead:-0}
    grep -q '^"proved"' "$results/proof.json" &&
        echo "beyond our count, a process takes $((overhead >> 20)) MiB, and $((${uncharged:-0} >> 20)) MiB that NVML charges to nobody"
}
shown() {
    total=$(preloading "$cap" nvidia-smi --query-gpu=uuid,memory.total --format=csv,noheader,nounits | grep "$card")
    echo "it shows ${total#*, } MiB for a share of 4096"
    [ "${total#*, }" = 4096 ]
}
killed() {
    mkfifo "$folder/taken"
    ours gpu-use memory 2200 --hold 60 >"$folder/taken" &
    pid=$(sed -n 's/.*"pid":\([0-9]*\).*/\1/p;q' "$folder/taken")
    [ -n "$pid" ] || return 1
    is_refused 2200 && refused=yes || refused=no
    kill -KILL "$pid"
    wait
    [ "$refused" = yes ] && ours gpu-use memory 2200 && echo "a second process was refused until the first was killed"
}

rm -f "$results/$part".*.*
share 1536
if [ "$part" = managed ]; then
    proof >/dev/null 2>&1 || true
    share 4096 && check allocation ours count-memory "$folder" managed
    exit
fi
check proof proof
for kind in context plain pool mapped ipc; do
    share 4096 && check "$kind" ours count-memory "$folder" "$kind"
done
share 4096 && check nvidia-smi shown
share 4096 && check kill killed
share 4 && check no-context is_refused 1
