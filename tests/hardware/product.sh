#!/bin/sh
# The whole product on a Kubernetes of one node, which changes nothing on this machine: product.sh RESULTS_FOLDER
set -eu
here=$(cd "$(dirname "$0")" && pwd)

missing() {
    echo "MISSING product start: $1"
    exit
}
[ "$(id -u)" = 0 ] || missing "a kubelet needs root"
for program in unshare nsenter ip; do
    PATH=$PATH:/usr/sbin:/sbin command -v $program >/dev/null || missing "there is no $program; install util-linux and iproute2"
done
[ -f "$here/cluster/piece.00" ] || missing "there is no cluster/piece.00; copy the folder cluster too"
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
trap 'exit 1' TERM INT
cat "$here"/cluster/piece.* | tar --extract --gzip --directory "$folder" ||
    missing "the pieces in the folder cluster do not unpack; copy all of them again"
# The pods run as the image's user.
chmod 755 "$folder"
cp "$here"/*.py "$folder/vramshare"

# The driver's folder is the one from which programs on this machine would load NVML.
driver=$(PATH=$PATH:/sbin ldconfig -p | sed -n 's|.*libnvidia-ml.so.1 .*=> \(.*\)/.*|\1|p' | head -n 1)
for place in $(echo "${LD_LIBRARY_PATH:-}" | tr : '\n' | tac); do
    if [ -e "$place/libnvidia-ml.so.1" ]; then driver=$place; fi
done
[ -n "$driver" ] || missing "libnvidia-ml.so.1 is not found; name its folder in LD_LIBRARY_PATH"
VRAMSHARE_DEV_CACHE=$folder "$folder/vramshare/dev" check-product "$driver" 2>"$1/product.log"
