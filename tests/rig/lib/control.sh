# shellcheck shell=bash
# The verbs that run outside the namespaces: up, down and enter.

cgroup_name() { echo "aicrun-rig-$(printf %s "$D" | cksum | cut -d' ' -f1)"; }

# The suite enters the rig some ten thousand times, so these two set a variable, which needs no subshell.
read_start_time() { # read_start_time PID: sets START_TIME, to nothing if the process has ended
    local stat fields
    START_TIME=
    { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 0
    read -ra fields <<<"${stat##*) }"
    [[ ${fields[0]} == Z ]] || START_TIME=${fields[19]}
}

is_up() { # sets INIT_PID to the rig's PID 1 as seen from outside; the start time guards against pid reuse
    local started
    [[ -s $D/pid ]] && read -r INIT_PID started <"$D/pid" &&
        read_start_time "$INIT_PID" && [[ $START_TIME == "$started" ]]
}

gone() { ! is_up; }

make_cgroups() { # one child of our current cgroup per hierarchy, so outer limits still hold
    local controllers path mount dir name
    name=$(cgroup_name)
    while IFS=: read -r _ controllers path; do
        mount=/sys/fs/cgroup/${controllers#name=}
        [[ -z $controllers && -d /sys/fs/cgroup/unified ]] && mount=/sys/fs/cgroup/unified
        [[ -e $mount/cgroup.procs ]] || continue
        dir=${mount%/}${path%/}/$name
        mkdir -p "$dir"; echo "$dir" >>"$D/cgroups"
        if [[ $controllers == cpuset ]]; then
            cat "$dir/../cpuset.cpus" >"$dir/cpuset.cpus"
            cat "$dir/../cpuset.mems" >"$dir/cpuset.mems"
        fi
    done </proc/self/cgroup
}

remove_cgroup() { [[ ! -d $1 ]] || find "$1" -depth -type d -exec rmdir {} +; }

join_cgroups() { local dir; while read -r dir; do echo $BASHPID >"$dir/cgroup.procs"; done <"$D/cgroups"; }

gres_minors() { # the render minors that Slurm manages, in IDX order
    local minor seen=' '
    case $RIG_GRES_ORDER in
    kfd) cut -d' ' -f1 "$D/gpus" ;;
    pci | autodetect) LC_ALL=C sort -k2,2 -k1,1n "$D/gpus" | cut -d' ' -f1 ;;
    *)
        for minor in ${RIG_GRES_ORDER//,/ }; do
            if [[ $minor == *[!0-9]* || $seen == *" $minor "* ]] || ! grep -q "^$minor " "$D/gpus"; then
                die "RIG_GRES_ORDER: want pci, kfd, autodetect or distinct render minors of GPUs, not '$minor'"
            fi
            seen+="$minor "; echo "$minor"
        done
        [[ $seen != ' ' ]] || die "RIG_GRES_ORDER names no GPU" ;;
    esac
}

describe_gpus() { # runs outside, because the rig hides /home, where the kit or the topology may lie
    /usr/bin/python3 -I "$KIT/sysfs.py" "$RIG_TOPOLOGY" "$D" && gres_minors >"$D/gres"
}

cmd_up() {
    [[ $D == /?* && $D != *[\ ,:]* ]] || die "RIG_DIR must be absolute, without space, comma or colon"
    [[ $D =~ ^/(etc|var|run|home|dev|sys)(/|$) ]] && die "RIG_DIR lies in a directory the rig replaces"
    grep -q :devices: /proc/self/cgroup || die "needs cgroup v1 (no devices hierarchy here)"
    is_up && die "already up in $D"
    grep -qE '^ *(226|511) ' /proc/devices && die "a real driver owns major 226 or 511 here"
    local rocm; rocm=$(rocm_root)
    [[ -d $rocm && -x $(nfs_client) ]] || die "it is not installed; run: make test"
    cmd_down
    umask 022
    mkdir -p "$D/log"; touch "$D/.rig"; chmod 755 "$D"
    (describe_gpus) || { cmd_down; exit 1; }
    cp -a "$rocm" "$D/rocm"
    [[ ! -d $(hip_root) ]] || ln -s "$(hip_root)" "$D/hip"
    cp "$(nfs_client)" "$D/nfs-client"
    cp "$KIT"/{authz,later_spur}.py "$D/"
    [[ -z $RIG_PYXIS ]] || gcc -shared -fPIC -I"${RIG_SLURM_PREFIX:-/usr}/include" -o "$D/pyxis.so" "$KIT/pyxis.c"
    [[ -z ${RIG_SPUR_LATER:-} ]] || gcc -shared -fPIC -o "$D/later-spur.so" "$KIT/later-spur.c"
    make_cgroups
    (
        join_cgroups
        mapfile -t settings < <(for v in "${!RIG_@}"; do echo "$v=${!v//$'\n'/\\n}"; done)
        exec env -i PATH="$INNER_PATH" "${settings[@]}" setsid \
            unshare --mount --pid --net --uts --ipc --cgroup --fork --kill-child bash "$SELF" _init
    ) </dev/null >"$D/log/init.log" 2>&1 &
    local keeper=$!
    until [[ -e $D/ready ]]; do # _init's own waits are bounded
        kill -0 $keeper 2>/dev/null || { tail "$D/log/init.log" >&2; die "start failed; see $D/log, then run down"; }
        sleep 0.05
    done
    echo "rig up in $D"
}

cmd_down() {
    [[ -e $D ]] || return 0
    [[ -e $D/.rig ]] || rmdir "$D" 2>/dev/null || die "$D is not a rig directory; leaving it alone"
    local dir name
    name=$(cgroup_name)
    if is_up; then
        kill -KILL "$INIT_PID" # the kernel now ends every process in the pid namespace
        while read -r dir; do # ...except frozen ones (docker pause), so thaw ours
            find "$dir" -name freezer.state -exec sh -c 'echo THAWED >"$1"' _ {} \; 2>/dev/null || true
        done < <(grep /freezer/ "$D/cgroups")
        await "the rig's processes to end" gone
    fi
    if [[ -e $D/cgroups ]]; then
        while read -r dir; do
            [[ $dir == /sys/fs/cgroup/*"$name" ]] && await "removal of $dir" remove_cgroup "$dir"
        done <"$D/cgroups"
    fi
    rm -rf --one-file-system "$D"
}

cmd_enter() {
    local user=root home onward=()
    [[ ${1:-} == -u ]] && { user=$2; shift 2; }
    [[ ${1:-} == -2 ]] && { onward=(nsenter --target "$(cat "$D/login2.pid")" --mount --uts); shift; }
    [[ ${1:-} == -- ]] && shift
    (($#)) || set -- bash
    is_up || die "not up in $D"
    home=/home/$user
    join_cgroups
    # shellcheck disable=SC2016 # the inner shell expands these
    exec nsenter --target "$INIT_PID" --mount --pid --net --uts --ipc --cgroup "${onward[@]}" \
        setpriv --reuid "$user" --regid "$user" --init-groups \
        env -i PATH="$INNER_PATH" HOME="$home" USER="$user" LOGNAME="$user" TERM="${TERM:-dumb}" \
        LANG=C.UTF-8 XDG_RUNTIME_DIR="/run/user/$user" \
        sh -c 'cd "$1" 2>/dev/null || cd; shift; exec "$@"' sh "$PWD" "$@"
}
