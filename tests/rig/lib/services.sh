# shellcheck shell=bash
# The services inside the namespaces: the container engines, sshd and the shared folders.

listening() { [[ -n $(ss -Hltn "sport = :$1") ]]; }

choose_docker() { # /usr/bin/docker stays client 20.10 either way
    echo '{}' >/etc/docker/daemon.json
    [[ $RIG_DOCKER == new && -d $RIG_NEW_DOCKER ]] || return 0
    ln -s "$RIG_NEW_DOCKER"/* /run/rig/bin/
    # Debian 12's runc knows no time namespaces.
    echo '{"features": {"containerd-snapshotter": true, "time-namespaces": false}}' >/etc/docker/daemon.json
}

start_containers() {
    local home plugin=()
    mkdir -p /etc/docker /etc/containers
    choose_docker
    printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n[plugins."io.containerd.internal.v1.opt"]\npath = "%s"\n' \
        "$D/containerd/opt" >"$D/containerd.toml"
    containerd --config "$D/containerd.toml" --root "$D/containerd" >"$D/log/containerd.log" 2>&1 &
    busybox_root "$D/image"
    # A container mounts the real sysfs, so the shim falls back on this copy of the KFD tree.
    cp -R /sys/class/kfd/kfd/topology "$D/rocm/oracle/"
    tar -C "$D/image" -cf "$D/image.tar" .
    tar -C "$D/rocm" -cf "$D/rocm.tar" .
    await containerd test -S /run/containerd/containerd.sock
    if [[ $RIG_PLUGIN ]]; then
        /usr/bin/python3 -I "$D/authz.py" "$RIG_PLUGIN" >"$D/log/authz.log" 2>&1 &
        await "the authorization plugin" test -S /run/docker/plugins/rig-authz.sock
        plugin=(--authorization-plugin=rig-authz)
    fi
    dockerd --containerd /run/containerd/containerd.sock --data-root "$D/docker" "${plugin[@]}" \
        --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false --bridge=none \
        --exec-opt native.cgroupdriver=cgroupfs >"$D/log/dockerd.log" 2>&1 &

    printf '[storage]\ndriver = "overlay"\nrunroot = "/run/containers/storage"\ngraphroot = "%s"\n' \
        "$D/podman" >/etc/containers/storage.conf
    cat >/etc/containers/containers.conf <<CONF
[containers]
netns = "none"
default_ulimits = ["nofile=$(ulimit -Hn):$(ulimit -Hn)", "nproc=4096:4096"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
CONF
    if [[ -x $RIG_TOOLS/bin/docker-compose ]]; then
        # Compose builds through buildx, and asks it for a version, which conda-forge's build does not state.
        cat >"$D/docker-buildx" <<BUILDX
#!/bin/sh
[ "\$1" = docker-cli-plugin-metadata ] || exec $RIG_TOOLS/bin/docker-buildx "\$@"
echo '{"SchemaVersion": "0.1.0", "Vendor": "Docker Inc.", "Version": "v0.30.0"}'
BUILDX
        chmod +x "$D/docker-buildx"
        for home in /home/{root,ci,other}; do
            mkdir -p "$home/.docker/cli-plugins"
            ln -s "$RIG_TOOLS/bin/docker-compose" "$D/docker-buildx" "$home/.docker/cli-plugins/"
        done
        ln -s "$RIG_TOOLS"/bin/{act,docker-compose,apptainer,mksquashfs,unsquashfs,squashfuse,squashfuse_ll,fuse-overlayfs} /run/rig/bin/
    fi
}

import_images() {
    local import=(docker import -c 'ENV PATH=/bin' -c 'CMD ["sh"]')
    await dockerd docker version
    "${import[@]}" "$D/image.tar" rig/busybox
    "${import[@]}" "$D/rocm.tar" rig/rocm
}

start_sshd() { # `other` plays the CI runner, and logs in as ci@head
    local s=$D/ssh key
    mkdir -p "$s" /home/{ci,other}/.ssh
    for key in host_key id; do ssh-keygen -q -t ed25519 -N '' -C rig -f "$s/$key"; done
    cp "$s/id.pub" /home/ci/.ssh/authorized_keys
    printf '%s\n' 'ListenAddress 127.0.0.1:22' "HostKey $s/host_key" 'PidFile none' 'UsePAM no' \
        'PasswordAuthentication no' 'AllowUsers ci' "SetEnv PATH=$INNER_PATH" 'MaxStartups 100' >"$s/sshd_config"
    /usr/sbin/sshd -D -f "$s/sshd_config" -E "$D/log/sshd.log" &
    cp "$s/id" /home/other/.ssh/id_ed25519
    echo "head $(cat "$s/host_key.pub")" >/home/other/.ssh/known_hosts
    printf 'Host head\n  User ci\n' >/home/other/.ssh/config
}

start_shared() { # FUSE renames a deleted-but-open file to .fuse_hidden*, as NFS does to .nfs*
    mkdir -p "$D/shared-backing" /home/shared; chmod 1777 "$D/shared-backing"
    bindfs "$D/shared-backing" /home/shared
}

start_nfs() { # every host mounts /home/nfs for itself, so each has its own stale view
    mkdir -p "$D/nfs-backing" /home/nfs; chmod 1777 "$D/nfs-backing"
    "$D/nfs-client" "$D/nfs-backing" /home/nfs
    as_host login2 sh -c "echo \$\$ >$D/login2.pid; exec sleep infinity" &
    await login2 test -s "$D/login2.pid"
}

as_host() { # as_host NAME CMD...
    # shellcheck disable=SC2016 # the inner shell expands these
    unshare --uts --mount --propagation slave sh -ec '
        hostname "$0"
        umount -l /home/nfs; "$RIG_DIR/nfs-client" "$RIG_DIR/nfs-backing" /home/nfs
        [ ! -d "$RIG_DIR/topology-$0" ] || mount --bind "$RIG_DIR/topology-$0" /sys/class/kfd/kfd/topology
        [ ! -e "$RIG_DIR/hosts-$0" ] || mount --bind "$RIG_DIR/hosts-$0" /etc/hosts
        [ ! -e "/run/netns/$0" ] || set -- nsenter --net="/run/netns/$0" "$@"
        exec "$@"' "$@"
}
