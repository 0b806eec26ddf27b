#!/bin/sh
# A container that keeps borrowing, and between its loans takes all of its request. /taken/POD_NAME.size has the MiB that it
# is sure of. A refusal is noted as the driver notes a full card.
trap 'exit 0' TERM
while :; do
    # shellcheck disable=SC3028 # the image's sh has it.
    gpu-use memory $((3072 + RANDOM % 5000)) --hold 3 >>/taken/borrowed &
    wait $!
    size=$(cat "/taken/$POD_NAME.size") || size=1024
    gpu-use memory $((size - 301)) >/dev/null
    if [ $? = 2 ] && [ "$size" = "$(cat "/taken/$POD_NAME.size" || echo 1024)" ]; then
        echo "$VRAMSHARE_GPU_UUIDS $(date +%s): $POD_NAME was refused within its $size MiB" >>/taken/refused
    fi
    sleep 1
done
