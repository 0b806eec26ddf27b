#!/bin/sh
# Compute shares, with our own programs: compute.sh RESULTS_FOLDER
# Nothing else may use the card. BUSY_SECONDS is the length of each check.
# shellcheck disable=SC2016 # The dollars in single quotes are awk's.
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

# Runs gpu-use as one pod: NUMBER GUARANTEE LIMIT ARGUMENTS [critical]. With a limit of 0 it has no library.
as_pod() {
    own=$folder/$1 library=
    if [ "$3" != 0 ]; then
        library=$own/libvramshare_preload.so
        mkdir "$own"
        cp "$here/lib/libvramshare_preload.so" "$own"
        printf 'pod %s\nguarantee %s\nlimit %s\n%s\n%s\n' "$1" $(($2 * 10000)) $(($3 * 10000)) "${5:-}" "$card" >"$own/compute"
        head -c 256 /dev/zero >"$own/budgets"
        ln -s ../turns "$own/turns.0"
    fi
    # shellcheck disable=SC2086 # The arguments are several words.
    timeout -s KILL $((seconds + 10)) env LD_PRELOAD="$library ${LD_PRELOAD:-}" \
        "$here/lib/loader" --library-path "$libraries" "$here/bin/gpu-use" $4
}

# Keeps the card busy as one pod: NUMBER GUARANTEE LIMIT OPTIONS
busy() {
    as_pod "$1" "$2" "$3" "busy $seconds --round $round $4"
}

empty_card() {
    rm -rf "${folder:?}"/*
    : >"$folder/turns"
}

# Runs pods together, and notes whether each is within 3 points: NAME, then GUARANTEE LIMIT WANTED OPTIONS for each.
check() {
    name=$1
    shift
    empty_card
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
        *) [ "${got%.*}" -ge $((percent - 3)) ] && [ "${got%.*}" -lt $((percent + 3)) ] || verdict=FAIL ;;
        esac
    done
    echo "$verdict compute $name: $said"
}

# Whether the agent reads from NVML about what a pod with a limit of 40 gets.
utilization() {
    empty_card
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

# Prints a verdict from the last lines of a check's logs, joined in the order of their names: NAME NUMBERS AWK_PROGRAM
judge() {
    tail -q -n 1 "$results/compute.$1".*.log | tr '\n' ' ' | awk -v name="$1" -v numbers="$2" '
        function say(passes, text) { print (passes ? "PASS" : "FAIL") " compute " name ": " text }
        NF != numbers || /[^0-9. ]/ { say(0, "a program failed; see its log"); exit }
        {'"$3"'}'
}

# A critical server's p99 over its p99 alone, and the training's part of the rest: NAME MOST TRAINING_OPTIONS
server() {
    log=$results/compute.$1 serve="serve $seconds --round $round"
    as_pod 0 0 0 "$serve" >"$log.0.log" 2>&1 || true
    for limit in 0 100; do
        empty_card
        as_pod 1 50 $limit "$serve" critical >"$log.1$limit.log" 2>&1 &
        busy 2 0 $limit "$3" >"$log.2$limit.log" 2>&1 &
        wait
    done
    judge "$1" 11 'delay = $8 / $2; rate = 100 * $11 / (100 - $9)
        say(delay <= '"$2"' && rate >= 85, sprintf("%.2f times its p99 alone (%.2f with no library); training gets %.0f%%", delay, $5 / $2, rate))'
}

# What four small pods get with the library, one with a guarantee, of what they get without: NAME OPTIONS
small() {
    for limit in 0 100; do
        empty_card
        for pod in 1 2 3 4; do
            as_pod $pod $((pod == 1 ? 50 : 0)) $limit "serve $seconds --round $round --seed $pod $2" \
                >"$results/compute.$1.$limit$pod.log" 2>&1 &
        done
        wait
    done
    judge "$1" 24 'rate = 100 * ($15 + $18 + $21 + $24) / ($3 + $6 + $9 + $12); say(rate >= 95, sprintf("%.1f percent", rate))'
}

# What the library adds to a launch on a card where nobody has asked for anything.
launch() {
    empty_card
    for limit in 0 100; do
        for turn in 1 2 3 4 5; do
            as_pod $turn 0 $limit "launches $((seconds * 20000))" 2>&1 || true
        done | sort -n | head -n 1 >"$results/compute.launch.$limit.log"
    done
    judge launch 2 'say($2 - $1 <= 30, sprintf("%.0f ns more than %.0f", $2 - $1, $1))'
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
server server 1.2 '--kernel 1000'
# Neither can be held in the middle, so they have no target.
server server-graphs 1000 "$graphs"
server server-long 1000 "$long"
small small-cpu '--kernel 20 --kernels 50 --gap 200 --pause 0'
small small-random '--kernel 50 --kernels 10 --pause 4000'
launch
utilization
