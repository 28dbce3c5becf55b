# shellcheck shell=bash disable=SC2154
# Four nodes, with two stand-in GPUs each, and no accounting. Jobs in `urgent` preempt those in `main`.
make_machines
mkdir -p state spool gpus /run/munge /etc/slurm
head -c 128 /dev/urandom >munge.key
chmod 600 munge.key
munged --force --key-file "$PWD/munge.key" --log-file "$PWD/log/munged.log" --seed-file "$PWD/munge.seed"

for number in 0 1; do mknod "gpus/$number" c 1 3; done
echo "Name=gpu File=$PWD/gpus/[0-1] Flags=amd_gpu_env" >/etc/slurm/gres.conf
# SLURM's own support for cgroup v2 needs systemd, which a lab has not.
tracking=cgroup
[ "$(stat -fc %T /sys/fs/cgroup)" != cgroup2fs ] || tracking=linuxproc
echo "CgroupPlugin=cgroup/v1" >/etc/slurm/cgroup.conf

cat >/etc/slurm/slurm.conf <<END
ClusterName=lab
SlurmctldHost=$(hostname)
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool/%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$PWD/log/slurmctld.log
SlurmdLogFile=$PWD/log/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/$tracking
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=2
GresTypes=gpu
# The nodes claim more than the machine has.
SlurmdParameters=config_overrides
NodeName=lab-[1-4] CPUs=4 RealMemory=4000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
# The partition of mi300-slurm.toml.
PartitionName=mi300 Nodes=ALL PriorityTier=1
END
slurmctld -c
for number in 1 2 3 4; do
    mkdir "spool/lab-$number"
    on_machine "lab-$number" slurmd -N "lab-$number"
done
all_idle() { [ "$(sinfo --noheader --partition main --format '%t %D')" = "idle 4" ]; }
await all_idle

# For the container wrappers.
start_docker
# Docker has just closed the lab's own network to forwarding, which the nodes' bridge needs.
iptables --policy FORWARD ACCEPT
mkdir image
tar --extract --to-stdout --file image.tar layer.tar | tar --extract --directory image

write_profile <<END
[slurm]
partition = "main"
# So that no two replicas share a node.
cpus = 3
python = ["$with_net_admin", "$python"]
network_faults = true
END
