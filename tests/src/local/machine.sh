#!/bin/sh
# The first process of a machine, in fresh namespaces: machine.sh HOSTNAME MOUNT_POINT [SHARED_FOLDER]...
# It moves into a root file system in memory, where all that comes from the host is read-only.
set -eu
name=$1 root=$2
shift 2

# /proc is still the host's, so this is the PID by which the host can reach us.
read -r host_pid _ </proc/self/stat

read_only() { mount -o remount,bind,ro "$1"; }
share() {
    mkdir -p "$root$1"
    mount --bind "$1" "$root$1"
    read_only "$root$1"
}

umask 022
mount -t tmpfs -o mode=755 root "$root"
cd "$root"
mkdir -p dev/pts dev/shm etc/services.d host proc root run sys tmp var/lib var/log
chmod 1777 tmp
ln -s ../run var/run
mount -t tmpfs -o mode=755 state var/lib

for folder in /usr /bin /sbin /lib /lib64 /etc/alternatives; do
    if [ -L "$folder" ]; then
        cp -P "$folder" ".$folder"
    elif [ -d "$folder" ]; then
        share "$folder"
    fi
done
for folder; do share "$folder"; done
cp /etc/passwd /etc/group /etc/os-release /etc/ld.so.cache etc/
echo "127.0.0.1 localhost $name" >etc/hosts
: >etc/resolv.conf
tr -d - </proc/sys/kernel/random/uuid >etc/machine-id

for device in null zero full random urandom tty; do cp -a "/dev/$device" dev/; done
ln -s null dev/kmsg # The kubelet must open it, but has no business with the host's kernel log.
ln -s /proc/self/fd dev/fd
ln -s pts/ptmx dev/ptmx
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts

mount -t sysfs -o ro sysfs sys
mount --rbind /sys/fs/cgroup sys/fs/cgroup
mount -t proc proc proc
echo "$name" >proc/sys/kernel/hostname
pivot_root . host
cd /
umount -l /host
rmdir /host
findmnt -Rrno TARGET /sys/fs/cgroup | while read -r cgroup; do read_only "$cgroup"; done

# Only the network's settings belong to this machine. The kubelet insists on values for some of the host's,
# so it is shown files that hold them.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
read_only /proc/sys
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp /run/sysctl.XXXXXX)
    echo "${setting#*=}" >"$file"
    if [ -e "/proc/sys/${setting%=*}" ]; then mount --bind "$file" "/proc/sys/${setting%=*}"; fi
done
mount --make-rshared /

echo 1 >/proc/sys/net/ipv4/ip_forward
if [ -d /proc/sys/net/ipv6 ]; then echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6; fi
ip link set lo up

echo "$host_pid"
exec 3<&0 >/dev/null 2>&1

# The machine ends when its owner's pipe closes, however the owner died, unless a line came through it first.
# Meanwhile `wait` reaps orphans.
{ read -r _ <&3 && exec sleep infinity; } &
wait $!
