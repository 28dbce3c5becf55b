# shellcheck shell=bash disable=SC2154,SC2034
# What every lab has, as a company's cluster would: an ordinary user whose shell is tcsh, and a proxy.

# Root's folders may be closed to others. The lab has its own mounts, so they are opened only there.
open_folders() {
    local path part folder top
    mkdir -m 700 /run/opened
    mkdir /run/opened/reports
    mount --bind "$checkout/reports" /run/opened/reports
    for path in "$base" "$LAB_VENV" "$checkout"; do
        folder=
        while IFS= read -r -d / part; do
            folder=$folder/$part
            if ! as_the_user test -x "$folder"; then
                top=$(mktemp -d -p /run/opened)
                chmod 755 "$top"
                mount -t overlay overlay -o "lowerdir=$top:$folder" "$folder"
            fi
        done <<<"$(realpath "$path" | cut -c 2-)/"
    done
    mountpoint -q "$checkout/reports" || mount --bind /run/opened/reports "$checkout/reports"
}

# A locked account would take no SSH key. /etc is the lab's own copy.
useradd --uid 20202 --user-group --home-dir "$home" --shell /usr/bin/tcsh --password '*' --no-log-init "$LAB_USER"
install -d -o "$LAB_USER" -g "$LAB_USER" "$home"
as_the_user test -w "$home" || { echo "lab: others cannot enter $LAB_STORE; set LAB_STORE" >&2; exit 1; }
# The tests are also the lab's administrator. trainquake itself never calls sudo.
cat >/etc/sudoers <<END
Defaults !env_reset, !fqdn, !use_pty, !pam_session, !pam_acct_mgmt, !pam_setcred, !syslog
$LAB_USER ALL=(ALL:ALL) NOPASSWD: ALL
END
chmod 440 /etc/sudoers
# How a site lets a user have network faults: one capability, and a cgroup to make others in.
mkdir -p /usr/local/bin
cat >"$with_net_admin" <<END
#!/bin/sh
exec sudo setpriv --reuid $LAB_USER --regid $LAB_USER --init-groups \\
    --inh-caps +net_admin --ambient-caps +net_admin env TMPDIR=$TMPDIR "\$@"
END
chmod 755 "$with_net_admin"
for group in /sys/fs/cgroup/unified /sys/fs/cgroup/lab; do
    [ ! -d "$group" ] || chown "$LAB_USER" "$group" "$group/cgroup.procs"
done
if mkdir "$checkout/reports" 2>/dev/null; then chown --reference "$checkout" "$checkout/reports"; fi
setfacl --modify "user:$LAB_USER:rwx" "$checkout/reports" || echo "lab: its user cannot write in reports/" >&2
open_folders

ip link add lab-switch type bridge
ip address add "$address/24" dev lab-switch
ip link set lab-switch up
echo "$address $(hostname)" >>/etc/hosts

install -m 666 /dev/null "$LAB_PROXY_MISTAKES"
setsid "$python" -I "$LAB_SOURCE/proxy.py" "$address" 3128 "$LAB_PROXY_MISTAKES" </dev/null >log/proxy.log 2>&1 &
# As a site's usually does, no_proxy has the servers that its administrator thought of, and no host of a job.
proxy=http://$address:3128 not_by_proxy=$address,.corp.invalid
proxy_variables=({http_proxy,https_proxy,HTTP_PROXY,HTTPS_PROXY}"=$proxy" {no_proxy,NO_PROXY}"=$not_by_proxy")
printf '%s\n' "${proxy_variables[@]}" >variables
