#!/bin/sh
# The memory cap's checklist, on the first card: cap.sh RESULTS_FOLDER
# It takes at most 4 GiB where the cap holds, and 7 GiB where it does not.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
results=$1
libraries=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
deadline=$(($(date +%s) + 280))
status=0

ask() { timeout -s KILL 10 nvidia-smi --query-gpu="$1" --format=csv,noheader,nounits | sed -n 1p; }
card=$(ask uuid)
if [ "$(ask memory.free)" -lt 7168 ]; then
    echo "error: the first card has less than 7 GiB free; stop what uses it" >&2
    exit 2
fi
export CUDA_VISIBLE_DEVICES="$card"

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
# Becomes a command with these libraries preloaded, for a minute at most and never past the deadline.
become() {
    preloads=$1
    shift
    left=$((deadline - $(date +%s)))
    exec timeout -s KILL $((left > 60 ? 60 : left < 1 ? 1 : left)) env LD_PRELOAD="$preloads ${LD_PRELOAD:-}" "$@"
}
capped() { (become "$cap" "$@"); }
ours() {
    program=$1
    shift
    (become "$cap $trace" "$here/lib/loader" --library-path "$libraries" "$here/bin/$program" "$@")
}
# Runs a check, and notes its verdict with the last thing that it said.
check() {
    name=$1
    shift
    code=0
    IOCTL_TRACE=$results/cap.$name.trace "$@" >"$results/cap.$name.log" 2>&1 || code=$?
    case $code in
    0) verdict=PASS ;;
    77) verdict=MISSING status=$((status == 0 ? 3 : status)) ;;
    *) verdict=FAIL status=1 ;;
    esac
    echo "$verdict cap $name: $(tail -n 1 "$results/cap.$name.log")" | tee -a "$results/cap.verdict.txt"
}
is_refused() {
    ours gpu-use memory "$1" && return 1
    [ $? = 2 ]
}

proof() {
    overhead=$(ours vramshare-probe "$folder" libcuda.so.1 libnvidia-ml.so.1) || { overhead=0 && return 1; }
    echo "CUDA and NVML show the share, and the driver takes $((overhead >> 20)) MiB beyond our count"
}
shown() {
    total=$(capped nvidia-smi --query-gpu=uuid,memory.total --format=csv,noheader,nounits | grep "$card")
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
framework() {
    command -v python3 >/dev/null || { echo "there is no python3" && return 77; }
    capped python3 "$here/frameworks.py" "$1"
}

rm -f "$results"/cap.*
share 1536 && check proof proof
for kind in context plain pool mapped managed ipc; do
    share 4096 && check "$kind" ours count-memory "$folder" "$kind"
done
share 4096 && check nvidia-smi shown
share 4096 && check kill killed
share 4 && check no-context is_refused 1
for name in torch jax cupy; do
    share 4096 && check "$name" framework "$name"
done
[ "$status" = 0 ] || echo "The memory cap's checklist has not passed."
(exit "$status")
