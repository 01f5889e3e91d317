#!/bin/sh
# What a container may do, a line for each point. test_privileged.py runs it with and without aicrun.
try() {
    name=$1; shift
    if "$@" >/dev/null 2>&1; then echo "$name: yes"; else echo "$name: no"; fi
}
rewrite() { value=$(cat "$1") && echo "$value" >"$1"; }

grep -E '^(Cap|Seccomp:|NoNewPrivs)' /proc/self/status
echo "profile: $(cat /proc/self/attr/current)"
echo "cgroup: $(cat /proc/self/cgroup), $(head -1 /sys/fs/cgroup/cgroup.procs), $(cat /sys/fs/cgroup/cgroup.controllers)"
echo "masked: $(grep -c ' /proc/' /proc/mounts) $(ls /sys/firmware | wc -l)"
echo "interfaces: $(ls /sys/class/net /sys/devices/virtual/net | xargs)"
echo "own: $(ls /dev/shm /dev/pts | xargs)"
echo "devices: $(find /dev ! -path '/dev/dri*' \( -type b -o -type c \) | sort | xargs)"
try mount mount -t tmpfs none /tmp
try unshare unshare --mount --net --pid --user --fork true
try sysctl rewrite /proc/sys/kernel/numa_balancing
try 'write to /sys/kernel' rewrite /sys/kernel/mm/transparent_hugepage/use_zero_page
try 'write to a device in /sys' rewrite /sys/block/vda/queue/read_ahead_kb
try 'write to a module in /sys' rewrite /sys/module/printk/parameters/time
try 'make a cgroup' mkdir /sys/fs/cgroup/probe
try 'read a disk' head -c 512 /dev/vda
try 'make a node' sh -c 'mknod /tmp/kmsg c 1 11 && : </tmp/kmsg'
try fuse sh -c ': </dev/fuse'
try dmesg dmesg
try 'make an interface' ip link add probe type veth
try 'lock memory' sh -c 'ulimit -l unlimited'
