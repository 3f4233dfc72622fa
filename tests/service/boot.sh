#!/bin/sh
# Become the systemd of a throwaway container. Run as the first process of new namespaces.
# Usage: boot.sh FOLDER [PATH...]. The root is this machine's, under an overlay in memory, with FOLDER/files
# copied over it. Each PATH is shown read-only, for the sake of those on other file systems.
set -eu
folder=$1
shift
mount -t tmpfs tmpfs "$folder/memory"
cd "$folder/memory"
mkdir upper work root
mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root
cd root

# None of this machine's services, devices or settings of the kernel.
for hidden in dev run etc/systemd/system etc/systemd/system-generators \
    lib/systemd/system-generators lib/systemd/system/sysinit.target.wants; do
    if [ -d "$hidden" ]; then mount -t tmpfs -o mode=755 tmpfs "$hidden"; fi
done
for node in null zero full random urandom; do
    cp -a "/dev/$node" dev/
done
mkdir -m 1777 dev/shm
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
for path in "$@"; do
    mkdir -p ".$path"
    mount --bind -o ro "$path" ".$path"
done
cp -r "$folder/files/." .

pivot_root . mnt
umount --lazy /mnt
exec setpriv --bounding-set -sys_module,-sys_time,-sys_rawio,-syslog,-audit_control,-mac_admin \
    env -i container=ingestd-test /lib/systemd/systemd --unit=test.target
