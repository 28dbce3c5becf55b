# shellcheck shell=bash disable=SC2154
# Four machines, each with an sshd.
make_machines
mkdir -p /run/sshd
id sshd >/dev/null 2>&1 || useradd --system sshd
ssh-keygen -q -t ed25519 -N '' -f host-key
as_the_user ssh-keygen -q -t ed25519 -N '' -f "$home/key"
echo "lab-* $(cat host-key.pub)" >known-hosts

cat >sshd.conf <<END
HostKey $PWD/host-key
AuthorizedKeysFile $home/key.pub
PermitRootLogin no
PasswordAuthentication no
# The keys are under /tmp.
StrictModes no
PidFile none
SetEnv TMPDIR=$TMPDIR ${proxy_variables[*]}
END
for number in 1 2 3 4; do on_machine "lab-$number" /usr/sbin/sshd -f "$PWD/sshd.conf" -E "$PWD/log/sshd.log"; done

# The user's config is made for working by hand, and their shell talks as it starts.
as_the_user mkdir "$home/.ssh"
as_the_user tee "$home/.ssh/config" >/dev/null <<END
IdentityFile $home/key
GlobalKnownHostsFile $PWD/known-hosts
RemoteCommand tmux new-session -A
RequestTTY force
LocalForward 127.0.0.1:8888 127.0.0.1:8888
ExitOnForwardFailure yes
ControlMaster auto
ControlPath $TMPDIR/ssh-%h
END
echo 'echo Welcome to $HOST' >"$home/.tcshrc"
await as_the_user ssh -o BatchMode=yes -o RemoteCommand=true lab-4

write_profile <<END
[ssh]
machines = ["lab-1", "lab-2", "lab-3", "lab-4"]
python = ["$with_net_admin", "$python"]
network_faults = true
END
