# shellcheck shell=bash
# The scheduler, on two nodes that share /dev and the Docker engine: Slurm, or SPUR.

nodes_idle() { [[ $(sinfo -h -N -o '%N %T' | sort -u | grep -ci ' idle$') == 2 ]]; }

write_gres_conf() { # write_gres_conf CPUS
    local minors i j links flags=${RIG_GRES_FLAGS:+ Flags=$RIG_GRES_FLAGS}
    mapfile -t minors <"$D/gres"
    if [[ $RIG_GRES_ORDER != autodetect ]]; then
        for i in "${minors[@]}"; do echo "Name=gpu File=/dev/dri/renderD$i$flags"; done >/etc/slurm/gres.conf
        return
    fi
    # Slurm reads fake_gpus.conf in place of the rsmi library. Like the rsmi plugin, this gives
    # each GPU a Links list with -1 at its PCI rank, which is what Slurm sorts by.
    echo AutoDetect=rsmi >/etc/slurm/gres.conf
    # Fake GPUs carry no flags, so jobs get no *_VISIBLE_DEVICES unless File lines supply some.
    [[ -z $flags ]] || sort -n "$D/gres" | sed "s|.*|Name=gpu File=/dev/dri/renderD&$flags|" >>/etc/slurm/gres.conf
    for i in "${!minors[@]}"; do
        links=
        for j in "${!minors[@]}"; do links+=,$((i == j ? -1 : 0)); done
        echo "instinct|$1|0-$(($1 - 1))|${links#,}|/dev/dri/renderD${minors[i]}"
    done >/etc/slurm/fake_gpus.conf
}

connect_node2() { # by two links, rig1 for Slurm and rig2; Docker's containers stay in the network of head and node1
    local link name net
    ip netns add node2; ip -n node2 link set lo up
    for link in rig2:203.0.113 rig1:198.51.100; do
        IFS=: read -r name net <<<"$link"
        ip link add "$name" type veth peer name "$name" netns node2
        ip addr add "$net.11/24" dev "$name"; ip link set "$name" up
        ip -n node2 addr add "$net.12/24" dev "$name"; ip -n node2 link set "$name" up
    done
    printf '127.0.0.1 localhost\n%s.11 node1 head\n%s.12 node2\n' "$net" "$net" | tee "$D"/hosts-node{1,2} >/etc/hosts
}

start_slurm() {
    local n gpus cpus net=127.0.0 head=127.0.0.1
    [[ -z $RIG_NETWORKED ]] || { connect_node2; net=198.51.100; head=$net.11; }
    gpus=$(wc -l <"$D/gres"); cpus=$((gpus > 16 ? gpus : 16)) # enough for a job on every GPU
    mkdir -p "$D"/slurm/{ctld,node1,node2} "$D/munge" /etc/slurm
    (umask 077; head -c 128 /dev/urandom >"$D/munge/key")
    munged --force --key-file="$D/munge/key" --log-file="$D/log/munged.log" \
        --pid-file="$D/munge/pid" --seed-file="$D/munge/seed"

    cat >/etc/slurm/slurm.conf <<CONF
ClusterName=rig
SlurmctldHost=head($head)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=/run/munge/munge.socket.2,cred_expire=5
StateSaveLocation=$D/slurm/ctld
SlurmdSpoolDir=$D/slurm/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$D/log/slurmctld.log
SlurmdLogFile=$D/log/slurmd-%n.log
JobCompType=jobcomp/filetxt
JobCompLoc=$D/log/jobcomp.txt
FirstJobId=$RIG_FIRST_JOB
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/$RIG_PROCTRACK
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
PropagateResourceLimits=NONE
ReturnToService=2
MessageTimeout=5
KillWait=$RIG_KILLWAIT
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
NodeName=node1 NodeAddr=$net.11 Port=6821 CPUs=$cpus RealMemory=8000 Gres=gpu:$gpus
NodeName=node2 NodeAddr=$net.12 Port=6822 Weight=2 CPUs=$cpus RealMemory=8000 Gres=gpu:$gpus
PartitionName=gpu Nodes=node[1-2] Default=YES MaxTime=INFINITE State=UP
$(printf %b "$RIG_SLURM_EXTRA")
CONF
    printf '%s\n' CgroupPlugin=cgroup/v1 "ConstrainDevices=$RIG_CONSTRAIN" >/etc/slurm/cgroup.conf
    write_gres_conf "$cpus"
    [[ -z $RIG_PYXIS ]] || echo "required $D/pyxis.so" >/etc/slurm/plugstack.conf

    slurmctld -D -c >"$D/log/slurmctld.out" 2>&1 &
    await slurmctld listening 6817
    for n in node1 node2; do # own host name each; /dev and the Docker engine are shared
        as_host $n slurmd -D -N $n >"$D/log/slurmd-$n.out" 2>&1 &
    done
}

start_spur() { # its daemons look for updates at start, which comes to nothing in this network namespace
    local name n=0 conf=/etc/spur/spur.conf preload=
    for name in spur sbatch srun salloc squeue scancel scontrol sinfo sacct; do ln -s "$RIG_SPUR/spur" /run/rig/bin/$name; done
    mkdir -p /etc/spur /var/spool/spur /sys/fs/cgroup/spur "$D/spur"
    cat >/etc/spur/spur.conf <<CONF
cluster_name = "rig"

[controller]
listen_addr = "127.0.0.1:6817"
raft_listen_addr = "127.0.0.1:6821"
hosts = ["127.0.0.1"]
state_dir = "$D/spur"
first_job_id = $RIG_FIRST_JOB

[update]
check_on_startup = false

[metrics]
enabled = false

[rest_api]
enabled = false

[[partitions]]
name = "gpu"
default = true
nodes = "node[1-2]"
CONF
    if [[ ${RIG_SPUR_LATER:-} ]]; then # the stand-in takes the controller's port
        conf=$D/spurctld.conf; sed s/:6817/:6816/ /etc/spur/spur.conf >"$conf"
        [[ $RIG_CONSTRAIN == no ]] || preload=$D/later-spur.so
        PYTHONPATH=/run/rig/site /usr/bin/python3 -B "$D/later_spur.py" "$D" >"$D/log/later-spur.log" 2>&1 &
    fi
    "$RIG_SPUR/spurctld" -D -f "$conf" --state-dir "$D/spur" >"$D/log/spurctld.log" 2>&1 &
    await spurctld sinfo
    for name in node1 node2; do
        n=$((n + 1))
        # When a job ends, spurd kills what its cgroup folder lists. A shared one would list the other node's script.
        as_host $name sh -ec "mount -t tmpfs spool /var/spool/spur; mount -t tmpfs jobs /sys/fs/cgroup/spur
            LD_PRELOAD=$preload exec $RIG_SPUR/spurd -D -f /etc/spur/spur.conf -N $name \
            --controller http://127.0.0.1:6817 --listen 127.0.0.1$n:6818 --address 127.0.0.1$n" >"$D/log/spurd-$name.log" 2>&1 &
    done
}
