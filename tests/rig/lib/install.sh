# shellcheck shell=bash
# `rig install`: what the rig needs on the machine. Each step is skipped when its result is there.

PACKAGES=(slurmd slurmctld slurm-client munge docker.io podman crun uidmap busybox-static bindfs fuse3
    openssh-server openssh-client iproute2 procps tini python3 gcc libc6-dev binutils git make sudo tcsh
    python3-venv shellcheck rootlesskit slirp4netns fuse-overlayfs libfuse3-dev libslurm-dev docker-registry xz-utils)
[[ -x /usr/bin/node || -x /usr/local/bin/node ]] || PACKAGES+=(nodejs)

has_rocr() { # conda-forge builds it for x86-64 only
    [[ $(uname -m) == x86_64 && -z ${RIG_NO_ROCR:-} ]] && command -v micromamba >/dev/null
}

rocm_root() { # the cached root file system of rig/rocm; a change to its sources gives a new name
    echo "$RIG_CACHE/$(cat "$KIT"/oracle/* "$KIT/lib/install.sh" | sha256sum | cut -c1-12)$(has_rocr || echo -plain)"
}

hip_root() { echo "$(rocm_root)-hip"; } # too large for the image

nfs_client() { echo "$RIG_CACHE/nfs-client-$(sha256sum <"$KIT/nfs-client.c" | cut -c1-12)"; }

install_packages() (
    local policy=/usr/sbin/policy-rc.d installed
    installed=$(dpkg-query -Wf '${db:Status-Status}\n' "${PACKAGES[@]}" 2>/dev/null | grep -cx installed) || true
    ((installed < ${#PACKAGES[@]})) || return 0
    if [[ ! -e $policy ]]; then # keep the packages from starting services
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >$policy; chmod +x $policy
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${PACKAGES[@]}"
)

busybox_root() { # busybox_root DIR
    mkdir -p "$1"/{bin,dev,etc,proc,sys,tmp}; chmod 1777 "$1/tmp"
    cp /bin/busybox "$1/bin/"
    "$1/bin/busybox" --install "$1/bin" # hard links
    echo root:x:0:0::/:/bin/sh >"$1/etc/passwd"; echo root:x:0: >"$1/etc/group"
}

install_oracle() ( # busybox, the oracle, and the parts of this machine's glibc that it loads
    root=$(rocm_root)
    [[ ! -d $root ]] || return 0
    mkdir -p "$RIG_CACHE"
    new=$(mktemp -d "$root.XXXXXX"); trap 'rm -rf "$new"' EXIT
    chmod 755 "$new"
    busybox_root "$new"
    if has_rocr; then
        bash "$KIT/oracle/build" "$new/oracle"
        LD_LIBRARY_PATH=$new/oracle/lib ldd "$new/oracle/libexec/hsa-agents" | grep -o '/[^ ]*' |
            grep -vF "$new/" | xargs cp -L --parents -t "$new"
    else
        install -D "$KIT/oracle/open-nodes" "$new/oracle/hsa-agents"
    fi
    ln -s ../oracle/hsa-agents "$new/bin/"
    mv -T "$new" "$root" || [[ -d $root ]] # another install may have finished first
)

install_hip() (
    root=$(hip_root)
    if [[ -d $root ]] || ! has_rocr; then return 0; fi
    new=$(mktemp -d "$root.XXXXXX"); trap 'rm -rf "$new"' EXIT
    bash "$KIT/oracle/build" --hip "$new"
    mv -T "$new" "$root" || [[ -d $root ]]
)

install_mpi() { # a prefix each, since both have an mpiexec
    local name
    for name in mpich openmpi; do
        if [[ -x $RIG_TOOLS-$name/bin/mpiexec ]] || ! command -v micromamba >/dev/null; then continue; fi
        micromamba create -y -q -p "$RIG_TOOLS-$name" --override-channels -c conda-forge "$name" ||
            echo "rig: $name cannot be had here" >&2
    done
}

install_nfs_client() {
    local program; program=$(nfs_client)
    [[ ! -x $program ]] || return 0
    gcc -O2 -Wall -I/usr/include/fuse3 -o "$program.$$" "$KIT/nfs-client.c" -lfuse3
    mv "$program.$$" "$program"
}

cmd_install() {
    umask 022
    install_packages
    local tool
    for tool in docker-compose docker-buildx apptainer actionlint act; do # one by one: not every architecture has them all
        if [[ -x $RIG_TOOLS/bin/$tool ]] || ! command -v micromamba >/dev/null; then continue; fi
        micromamba "$([[ -d $RIG_TOOLS ]] && echo install || echo create)" -y -q -p "$RIG_TOOLS" \
            --override-channels -c conda-forge "$tool" || echo "rig: $tool cannot be had here" >&2
    done
    install_oracle
    install_hip
    install_mpi
    install_nfs_client
}
