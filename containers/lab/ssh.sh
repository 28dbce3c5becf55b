# shellcheck shell=bash disable=SC2154
# Four machines, each with an sshd.
make_machines
mkdir -p /run/sshd
id sshd >/dev/null 2>&1 || useradd --system sshd
ssh-keygen -q -t ed25519 -N '' -f host-key
ssh-keygen -q -t ed25519 -N '' -f key
echo "lab-* $(cat host-key.pub)" >known-hosts

cat >sshd.conf <<END
HostKey $PWD/host-key
AuthorizedKeysFile $PWD/key.pub
PermitRootLogin prohibit-password
PasswordAuthentication no
# The keys are under /tmp.
StrictModes no
PidFile none
SetEnv TMPDIR=$TMPDIR
END
# A locked account takes no key either. /etc is the lab's own copy.
usermod --password '*' root
for number in 1 2 3 4; do on_machine "lab-$number" /usr/sbin/sshd -f "$PWD/sshd.conf" -E "$PWD/log/sshd.log"; done

mkdir -p /etc/ssh
cat >/etc/ssh/ssh_config <<END
IdentityFile $PWD/key
GlobalKnownHostsFile $PWD/known-hosts
END
await ssh -o BatchMode=yes lab-4 true

write_profile <<END
[ssh]
machines = ["lab-1", "lab-2", "lab-3", "lab-4"]
python = "$python"
network_faults = true
END
