#!/bin/bash
# Run a command beside a real one-node SLURM. Needs root, and Debian's slurmctld, slurmd,
# slurm-client and munge. Everything lives in a network namespace that has only loopback,
# and the daemons end with the command.
#
#     benchmarks/slurm_node.sh python benchmarks/slurm_drill.py
set -euo pipefail
if [[ -z ${SLURM_NODE_INSIDE:-} ]]; then
    SLURM_NODE_INSIDE=1 exec unshare --net "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # SLURM resolves no name while 127.0.0.1 is the only address

state=$(mktemp -d)
chmod 755 "$state"
daemons=()
finish() {
    scancel --me || true
    for _ in {1..30}; do [[ -n $(squeue --noheader) ]] && sleep 1; done
    kill "${daemons[@]}"
    wait
    rm -r "$state"
}
trap finish EXIT

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=rehearsal
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=10
StateSaveLocation=$state
SlurmdSpoolDir=$state
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2
END

mungekey --keyfile="$state/munge.key"
munged --foreground --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munge.pid" --seed-file="$state/munge.seed" &>"$state/munged.log" &
daemons+=($!)
sleep 1
for daemon in slurmctld slurmd; do
    $daemon -D &>"$state/$daemon.log" &
    daemons+=($!)
done
for _ in {1..30}; do [[ $(sinfo --noheader --format=%t) == idle ]] && break || sleep 1; done
[[ $(sinfo --noheader --format=%t) == idle ]] || { tail "$state"/*.log; exit 1; }
"$@"
