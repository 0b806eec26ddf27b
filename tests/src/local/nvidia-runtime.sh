# shellcheck shell=sh
# runc behind a stand-in for NVIDIA's runtime: a container that names cards by UUID, in NVIDIA_VISIBLE_DEVICES
# or by mounts, gets a /dev/nvidiaN for each. The files are null devices. One that has cards in any way gets the
# simulated driver's folder.
bundle='' previous='' devices=''
for argument; do
    if [ "$previous" = --bundle ]; then bundle=$argument; fi
    previous=$argument
done

if [ -n "$bundle" ]; then
    asked=$(grep -oE '"(NVIDIA_VISIBLE_DEVICES=|/var/run/nvidia-container-devices/)GPU-[^"]*' "$bundle/config.json")
    while read -r uuid minor; do
        case $asked in *"$uuid"*)
            devices="$devices,{\"path\":\"/dev/nvidia$minor\",\"type\":\"c\",\"major\":1,\"minor\":3,\"fileMode\":438}"
        esac
    done </etc/nvidia-cards
    if [ -n "$devices" ]; then sed -i "s|\"linux\":{|&\"devices\":[${devices#,}],|" "$bundle/config.json"; fi

    driver=/run/nvidia/driver/usr/lib
    if [ -d $driver ] && grep -qE '"(/dev/nvidia[0-9]|NVIDIA_VISIBLE_DEVICES=all")' "$bundle/config.json"; then
        mount="{\"source\":\"$driver\",\"destination\":\"/run/nvidia-sim\",\"options\":[\"bind\"]}"
        sed -i "s|\"mounts\":\[|&$mount,|" "$bundle/config.json"
    fi
fi
exec /opt/bin/runc --rootless=true "$@"
