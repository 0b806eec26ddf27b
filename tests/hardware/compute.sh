#!/bin/sh
# Compute shares, with our own programs: compute.sh RESULTS_FOLDER
# Nothing else may use the card. BUSY_SECONDS is the length of each check.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
results=$1
seconds=${BUSY_SECONDS:-10}
libraries=$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
card=$CUDA_VISIBLE_DEVICES

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
# Without it every check fails, and its log says why.
round=$(timeout -s KILL 10 "$here/lib/loader" --library-path "$libraries" "$here/bin/gpu-use" round) || round=unknown

# Keeps the card busy as one pod: NUMBER GUARANTEE LIMIT OPTIONS
busy() {
    own=$folder/$1
    mkdir "$own"
    cp "$here/lib/libvramshare_preload.so" "$own"
    printf 'pod %s\nguarantee %s\nlimit %s\n%s\n' "$1" $(($2 * 10000)) $(($3 * 10000)) "$card" >"$own/compute"
    head -c 256 /dev/zero >"$own/budgets"
    ln -s ../turns "$own/turns.0"
    # shellcheck disable=SC2086 # The options are several words.
    timeout -s KILL $((seconds + 10)) env LD_PRELOAD="$own/libvramshare_preload.so ${LD_PRELOAD:-}" \
        "$here/lib/loader" --library-path "$libraries" "$here/bin/gpu-use" busy "$seconds" --round "$round" $4
}

# Runs pods together, and notes whether each is within 5 points: NAME, then GUARANTEE LIMIT WANTED OPTIONS for each.
check() {
    name=$1
    shift
    rm -rf "${folder:?}"/*
    : >"$folder/turns"
    pod=0 wanted=
    while [ $# -gt 0 ]; do
        pod=$((pod + 1)) wanted="$wanted $3"
        busy "$pod" "$1" "$2" "$4" >"$results/compute.$name.$pod.log" 2>&1 &
        shift 4
    done
    wait
    pod=0 verdict=PASS said=
    for percent in $wanted; do
        pod=$((pod + 1))
        got=$(tail -n 1 "$results/compute.$name.$pod.log")
        said="$said${said:+, }$got for $percent"
        case $got in
        '' | *[!0-9.]*) verdict=FAIL ;;
        *) [ "${got%.*}" -ge $((percent - 5)) ] && [ "${got%.*}" -lt $((percent + 5)) ] || verdict=FAIL ;;
        esac
    done
    echo "$verdict compute $name: $said"
}

# Whether the agent reads from NVML about what a pod with a limit of 40 gets.
utilization() {
    rm -rf "${folder:?}"/*
    : >"$folder/turns"
    gzip -dc "$here/bin/vramshare-agent.gz" >"$folder/agent"
    seconds=$((seconds + 4))
    busy 1 0 40 '' 2>&1 | {
        read -r _
        timeout -s KILL 18 "$here/lib/loader" --library-path "$libraries" "$folder/agent" --print-cards
        cat >/dev/null
    } >"$results/compute.agent.json" || true
    got=$(tr -d ' \n' <"$results/compute.agent.json" | sed -n 's/.*"byProcess":{"[0-9]*":\([0-9]*\).*/\1/p')
    if [ "${got:-0}" -ge 30 ] && [ "$got" -le 50 ]; then verdict=PASS; else verdict=FAIL; fi
    echo "$verdict compute utilization: ${got:-nothing} for 40"
}

short='--kernel 50' long='--kernel 40000' graphs='--kernel 50 --graph'
rm -f "$results"/compute.*.*
check alone 0 100 100 "$graphs"
check limit-short 0 40 40 "$short"
check limit-long 0 40 40 "$long"
check limit-graphs 0 40 40 "$graphs"
check pair-short 30 100 30 "$short" 70 100 70 "$short"
check pair-long 30 100 30 "$long" 70 100 70 "$long"
check pair-graphs 30 100 30 "$graphs" 70 100 70 "$graphs"
check pair-mixed 30 100 30 "$long" 70 100 70 "$short --call extended"
check pair-limited 30 30 30 "$short" 70 70 70 "$graphs"
check triple 20 100 20 "$long" 30 100 30 "$graphs" 50 100 50 "$short"
utilization
