# shellcheck shell=bash
# The rig's PID 1: it builds the machine inside the namespaces, then starts the services.

overlay() { # overlay LOWER TARGET: writes land in the state directory
    local dir=$D/overlay$2
    mkdir -p "$dir/upper" "$dir/scratch"
    mount -t overlay overlay -o "lowerdir=$1,upperdir=$dir/upper,workdir=$dir/scratch" "$2"
}

setup_mounts() {
    local c name major minor
    mount -t proc proc /proc
    overlay /etc /etc
    overlay /var /var
    mkdir -p "$D"/{run/rig/{src/aicrun,site},home/root}
    # The checkout may lie where the rig's users cannot go, or under /home, which is about to be covered.
    mount --bind -o ro "$KIT/../../aicrun" "$D/run/rig/src/aicrun"
    [[ -z $RIG_SITE ]] || mount --bind -o ro "$RIG_SITE" "$D/run/rig/site"
    mount --rbind "$D/run" /run
    mount --bind "$D/home" /home
    mkdir -p /run/rig/{bin,sysfs,dev} /run/{lock,munge,sshd,user/{root,ci,other}}

    # sysfs takes no new directories and no overlay. So /sys becomes a plain directory that holds
    # the stand-ins, and link_sysfs points every other name at a fresh mount of the real one.
    mount -t sysfs sysfs /run/rig/sysfs
    umount -l /sys
    mkdir -p "$D/sys/fs/cgroup"; mount --bind "$D/sys" /sys
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while IFS=: read -r _ c _; do
        [[ -n $c && $c != *=* ]] || continue
        mkdir "/sys/fs/cgroup/$c"; mount -t cgroup -o "$c" cgroup "/sys/fs/cgroup/$c"
    done </proc/self/cgroup

    # A minimal /dev: `docker run --privileged` copies it, so no disks or consoles belong here.
    mount -t tmpfs -o mode=755 tmpfs /run/rig/dev
    (
        cd /run/rig/dev || exit; mkdir pts shm mqueue dri dri/by-path
        for c in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0 fuse:10:229; do
            IFS=: read -r name major minor <<<"$c"; mknod -m 666 "$name" c "$major" "$minor"
        done
        ln -s pts/ptmx ptmx; ln -s /proc/self/fd fd
        ln -s fd/0 stdin; ln -s fd/1 stdout; ln -s fd/2 stderr
    )
    mount --move /run/rig/dev /dev
    mount -t devpts -o newinstance,ptmxmode=666,mode=620,gid=5 devpts /dev/pts
    mount -t tmpfs -o mode=1777 tmpfs /dev/shm
    mount --make-rshared /
}

link_sysfs() { # link_sysfs [/SUBDIR]
    local real name missing=()
    for real in "/run/rig/sysfs${1:-}"/*; do
        name=${real#/run/rig/sysfs}
        if [[ ! -e $real || -L /sys$name || $name == /fs/cgroup ]]; then continue
        elif [[ -d /sys$name ]]; then link_sysfs "$name"
        elif [[ ! -e /sys$name ]]; then missing+=("$real")
        fi
    done
    ((${#missing[@]} == 0)) || ln -s "${missing[@]}" "/sys${1:-}/"
}

setup_host() {
    hostname head
    ip link set lo up
    # Slurm resolves with AI_ADDRCONFIG, which fails if 127.0.0.1 is the only address.
    ip addr add 127.0.0.2/8 dev lo
    ip link add rig0 type veth; ip addr add 192.0.2.1/32 dev rig0; ip link set rig0 up # Open MPI shuns the loopback
    echo 1 >/proc/sys/net/ipv4/ip_forward # this namespace only; silences a warning on every docker run
    rm -f /etc/hosts /etc/resolv.conf
    printf '127.0.0.1 localhost head\n127.0.0.11 node1\n127.0.0.12 node2\n' >/etc/hosts
    echo 'nameserver 127.0.0.1' >/etc/resolv.conf
    groupadd -f render
    local uid=4242 user
    for user in ci other; do
        useradd -l -m -u $((uid++)) -U -p '*' -s /bin/bash -G video,render,docker $user
        chmod 755 /home/$user; chown $user: /run/user/$user
    done
    chmod 700 /run/user/*; chmod 1777 /run/lock
    echo 'ci ALL=(ALL) NOPASSWD:SETENV: ALL' >/etc/sudoers.d/rig
    echo "PATH=$INNER_PATH" >/etc/environment
    [[ -z $RIG_SLURM_PREFIX ]] || ln -s "$RIG_SLURM_PREFIX"/{bin,sbin}/* /run/rig/bin/
}

install_aicrun() { # as pip would, but on the checkout itself
    local venv=/run/rig/venv site
    /usr/bin/python3 -m venv --without-pip $venv
    for site in "$venv"/lib/*/site-packages; do printf '%s\n' /run/rig/{src,site} >"$site/rig.pth"; done
    printf '#!%s\nfrom aicrun.__main__ import main\nmain()\n' $venv/bin/python >/run/rig/bin/aicrun
    chmod +x /run/rig/bin/aicrun
}

stand_in() { # stand_in PATH MAJOR MINOR SYSFS_DIR: no driver is behind it, so an allowed open() gives ENXIO
    mknod -m 660 "$1" c "$2" "$3"
    echo "$2:$3" >"$4/dev"
}

setup_gpus() { # the nodes that sysfs.py listed; their sysfs side is already in place
    local name minor by_path
    stand_in /dev/kfd 511 0 /sys/class/kfd/kfd
    while read -r name minor by_path; do
        stand_in "/dev/dri/$name" 226 "$minor" "/sys/class/drm/$name"
        ln -s "../$name" "/dev/dri/by-path/$by_path"
    done <"$D/nodes"
    chgrp render /dev/kfd /dev/dri/renderD*; chgrp video /dev/dri/card*
    ln -s "$D/rocm/oracle/hsa-agents" /run/rig/bin/
    ln -s "$D/rocm" /run/rig/image
    [[ ! -e $D/hip ]] || ln -s "$D/hip/hip-devices" /run/rig/bin/
    if [[ $RIG_DISTINCT ]]; then # `as_host` puts this in place
        cp -R /sys/class/kfd/kfd/topology "$D/topology-node2"
        sed -i -E 's/^(unique_id [0-9]{8})[0-9]{4}/\12222/' "$D"/topology-node2/nodes/*/properties
    fi
}

cmd__init() {
    [[ $$ == 1 ]] || die "_init is internal"
    local pid; read -r pid _ </proc/self/stat # /proc is still the outer one
    read_start_time "$pid"; echo "$pid $START_TIME" >"$D/pid"
    export HOME=/home/root; cd / || exit; umask 022
    setup_mounts; setup_host
    setup_gpus; link_sysfs; start_containers; start_nfs
    if [[ $RIG_SPUR ]]; then start_spur; else start_slurm; fi
    start_sshd; start_shared; install_aicrun
    chown -hR ci: /home/ci; chown -hR other: /home/other
    import_images
    await "the nodes" nodes_idle
    await sshd listening 22
    touch "$D/ready"
    exec tini -- sleep infinity
}
