#!/bin/sh
# A notebook that is used every few seconds. With KILLED, its process is killed again and again, at whatever step it is.
# /taken/POD_NAME.cells gets what it says, and how it ends.
trap 'exit 0' TERM
# shellcheck disable=SC3028 # the image's sh has RANDOM.
while :; do
    life=$((KILLED ? 3 + RANDOM % 9 : 99999))
    {
        while sleep $((4 + RANDOM % 12)) && echo; do :; done | timeout -s KILL $life gpu-use notebook 2048
        echo "ended with $?"
    } >>"/taken/$POD_NAME.cells" 2>&1 &
    wait $!
    sleep 1
done
