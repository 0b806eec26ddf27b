# shellcheck shell=sh
# What a chaos container does with its first card, by its ROLE. The files in /taken/POD_NAME.* are for and from the run.
share=$((${VRAMSHARE_GPU_MEM_BYTES:-0} / 1048576))

wait_for_the_word() {
    : >"/taken/$POD_NAME.ready"
    until [ -e "/taken/$POD_NAME.begin" ]; do sleep 0.2; done
}
# It is greedy, and then takes all that it may: the share, less a context and the driver's rounding.
fill() {
    # A slice has no cap, and is itself what refuses more, so nothing is asked beyond it.
    { [ "${VRAMSHARE_GPU_UUIDS%%-*}" != MIG ] && gpu-use memory "$share" --hold 9999 >>/taken/beyond; } ||
        gpu-use memory $((share - 301)) --hold 9999 | tee -a /taken/within "$1" >/dev/null
}
# Past the cap, it takes whatever comes free.
hoard() {
    while :; do
        free=$(gpu-use-unloaded info) && free=${free##*free } && free=${free% MiB} && [ "$free" -gt 64 ] && {
            gpu-use-unloaded memory $((free - 2)) --hold 9999 >>"/taken/$POD_NAME.hoarded" &
        }
        sleep 1
    done
}

case $ROLE in
Hoarder) { wait_for_the_word && hoard; } >/dev/null 2>&1 & ;;
Neighbour) { wait_for_the_word && fill "/taken/$POD_NAME.filled"; } >/dev/null & ;;
*) [ "$share" = 0 ] || fill /dev/null & ;;
esac
