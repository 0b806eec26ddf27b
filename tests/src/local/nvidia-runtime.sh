# shellcheck shell=sh
# A stand-in for NVIDIA's runtime. A container that names cards, in NVIDIA_VISIBLE_DEVICES or by mounts, gets their
# device files and the control files, as null devices where the node has none. It leaves that variable as it is, as
# NVIDIA's legacy mode does; the other modes set it to `void`. Where the image and the pod both set it, the last one counts.
bundle='' previous='' devices=''
for argument; do
    if [ "$previous" = --bundle ]; then bundle=$argument; fi
    previous=$argument
done
config=$bundle/config.json

add() {
    numbers='"major":1,"minor":3'
    if [ -c "/dev/nvidia$1" ]; then numbers=$(stat -c '"major":%Hr,"minor":%Lr' "/dev/nvidia$1"); fi
    case $devices in *"/dev/nvidia$1\""*) return ;; esac
    grep -q "\"path\":\"/dev/nvidia$1\"" "$config" ||
        devices="$devices{\"path\":\"/dev/nvidia$1\",\"type\":\"c\",$numbers,\"fileMode\":438},"
}

if [ -n "$bundle" ]; then
    asked=$(grep -oE '"/var/run/nvidia-container-devices/[^"]*' "$config" ||
        grep -oE '"NVIDIA_VISIBLE_DEVICES=[^"]*' "$config" | tail -n 1)
    asked=,$(echo "$asked" | tr ',' '\n' | sed 's|.*[/=]||' | tr '\n' ,)
    while read -r index uuid files; do
        case $index$asked in [0-9]*,all,* | [0-9]*,"$index",* | *,"$uuid",*)
            for name in $files; do add "$name"; done
            has_card=yes
            ;;
        esac
    done </etc/nvidia-cards
    if [ -n "${has_card:-}" ]; then for name in ctl -uvm -uvm-tools; do add "$name"; done; fi
    if grep -q '"devices":\[{"path"' "$config"; then
        sed -i "s|\"devices\":\[{\"path\"|\"devices\":[$devices{\"path\"|" "$config"
    elif [ -n "$devices" ]; then
        sed -i "s|\"linux\":{|&\"devices\":[${devices%,}],|" "$config"
    fi
fi
exec /opt/bin/runc-with-driver "$@"
