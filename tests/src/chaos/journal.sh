#!/bin/sh
# A chaos container. It notes which cards and what share it received, and then the time, for as long as it lives.
# Times are hundredths of a second since the host booted, on a clock that all nodes share.
tick() {
    read -r now _ </proc/uptime
    now=${now%.*}${now#*.}
    echo "$now"
}

exec >"$(mktemp "/journal/$POD_NAME.XXXXXX")"
echo "$ORDER $POD_UID $POD_NAME $CONTAINER ${VRAMSHARE_GPU_MEM_BYTES:-0} ${NVIDIA_VISIBLE_DEVICES:-unset}"
tick
end=$((now + LIFE))
how=finished
trap 'end=$((now + LINGER)) how=stopped' TERM

# The text of use-memory.sh.
eval "$USE_MEMORY"

# A read that times out is a sleep that starts no process.
mkfifo /tmp/silence
exec 3<>/tmp/silence
while [ "$now" -lt "$end" ]; do
    # shellcheck disable=SC3045 # the image's sh has it.
    read -r -t 0.1 _ <&3
    tick
done
echo "$how"
