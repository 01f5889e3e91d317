# shellcheck shell=bash
# `rig install`: what the rig needs on the machine. Each step is skipped when its result is there.

PACKAGES=(slurmd slurmctld slurm-client munge docker.io podman crun uidmap busybox-static bindfs fuse3
    openssh-server openssh-client rsync iproute2 procps tini python3 gcc libc6-dev binutils git git-lfs make sudo tcsh
    python3-venv shellcheck rootlesskit slirp4netns fuse-overlayfs libfuse3-dev libslurm-dev docker-registry xz-utils)
[[ -x /usr/bin/node || -x /usr/local/bin/node ]] || PACKAGES+=(nodejs)

has_rocr() { # conda-forge builds it for x86-64 only
    [[ $(uname -m) == x86_64 && -z ${RIG_NO_ROCR:-} ]] && command -v micromamba >/dev/null
}

rocm_root() { # the cached root file system of rig/rocm; a change to its sources gives a new name
    local sum; sum=$({ cat "$KIT"/oracle/*; declare -f busybox_root install_oracle install_hip; } | sha256sum)
    echo "$RIG_CACHE/${sum:0:12}$(has_rocr || echo -plain)"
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

unpack_docker() ( # unpack_docker SUITE DIR: from this machine's mirror, with lists of its own, so the system's stay as they are
    work=$(mktemp -d); trap 'rm -rf "$work"' EXIT
    cd "$work" && mkdir -p lists/partial parts && chown -R _apt . || exit
    # shellcheck disable=SC2016 # apt expands this
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages] $mirror $1 main" >sources.list
    apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::Etc::SourceParts=$work/parts"
        -o "Dir::State::Lists=$work/lists" -o Dir::State::Status=/dev/null -o "Dir::Cache=$work")
    "${apt[@]}" update && "${apt[@]}" download docker.io docker-cli containerd || exit # their runc needs a newer libc
    for package in *.deb; do dpkg-deb -x "$package" root || exit; done
    cp root/usr/*bin/{docker,dockerd,docker-proxy,containerd,containerd-shim-runc-v2,ctr} "$2"
)

docker_works() ( # docker_works DIR: it is 28 or later, and runs a container in a rig
    [[ $("$1/dockerd" --version) =~ version\ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 28)) || exit
    trial=$(mktemp -d); chmod 755 "$trial"
    rig=(env RIG_DIR="$trial/rig" RIG_TOPOLOGY="$trial/topology.json" RIG_DOCKER=new RIG_NEW_DOCKER="$1" "$SELF")
    trap '"${rig[@]}" down && rm -r "$trial"' EXIT
    cd "$KIT" && python3 -Bc 'import json, topologies; print(json.dumps(topologies.load("shuffled")))' >"$trial/topology.json"
    "${rig[@]}" up >/dev/null && "${rig[@]}" enter -- docker run --rm rig/busybox true
)

install_new_docker() ( # these suites move, so the rig does without if neither has one that works
    [[ ! -d $RIG_NEW_DOCKER ]] || return 0
    new=$(mktemp -d "$RIG_NEW_DOCKER.XXXXXX"); trap 'rm -rf "$new"' EXIT
    chmod 755 "$new"
    for suite in testing unstable; do
        if unpack_docker $suite "$new" && docker_works "$new"; then
            mv -T "$new" "$RIG_NEW_DOCKER" || [[ -d $RIG_NEW_DOCKER ]]
            return
        fi
    done
    echo "rig: Docker 28 or later cannot be had here" >&2
)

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
    install_new_docker
}
