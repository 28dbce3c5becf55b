# shellcheck shell=bash disable=SC2034,SC2154
# What each lab's own script starts from. It runs inside the lab.
cd "$LAB_HOME" || exit

python=$LAB_VENV/bin/python
home=$LAB_HOME/home
address=198.19.0.1
with_net_admin=/usr/local/bin/with-net-admin
checkout=$(cd "$LAB_SOURCE/../.." && pwd)
# The lab's image is all but empty, so a container gets its programs by mounts.
base=$("$python" -c 'import sys; print(sys.base_prefix)')
mounts=$(printf '%s\n' /usr "$base" "$LAB_VENV" "$checkout" | sort -u | sed 's/.*/"&:&:ro"/' | paste -sd,)

serve() {
    setsid "$@" </dev/null >"log/$(basename "$1").log" 2>&1 &
}

as_the_user() { setpriv --reuid "$LAB_USER" --regid "$LAB_USER" --init-groups "$@"; }

await() {
    for _ in $(seq 600); do
        if "$@" >/dev/null 2>&1; then return; fi
        sleep 0.2
    done
    echo "lab: waited in vain for: $*" >&2
    return 1
}

# Machines lab-1 to lab-4 on the lab's switch, each with a network and a name of its own.
make_machines() {
    for number in 1 2 3 4; do
        local machine=lab-$number address=198.19.0.1$number
        echo "$address $machine" >>/etc/hosts
        ip netns add "$machine"
        ip link add "$machine" type veth peer name eth0 netns "$machine"
        ip link set "$machine" master lab-switch up
        ip -n "$machine" address add "$address/24" dev eth0
        ip -n "$machine" link set eth0 up
        ip -n "$machine" link set lo up
    done
}

# Runs a server on a machine. The clock of lab-2 is 30 s ahead of the others', which no result may show.
on_machine() {
    local machine=$1 clock=()
    shift
    [ "$machine" != lab-2 ] || clock=(--time --monotonic 30 --boottime 30 --fork)
    # shellcheck disable=SC2016
    nsenter --net="/run/netns/$machine" unshare --uts "${clock[@]}" sh -c 'hostname "$0" && exec "$@"' "$machine" "$@"
}

start_docker() {
    echo '{}' >docker.json
    serve dockerd --config-file docker.json --data-root "$PWD/docker" --storage-driver overlay2 --group "$LAB_USER"
    as_the_user mkdir "$home/.docker"
    printf '{"proxies": {"default": {"httpProxy": "%s", "httpsProxy": "%s", "noProxy": "%s"}}}\n' \
        "$proxy" "$proxy" "$not_by_proxy" >"$home/.docker/config.json"
    "$python" "$LAB_SOURCE/image.py" image.tar
    await docker version
    docker load --quiet --input image.tar >/dev/null
    # What any profile needs in order to use that image.
    printf 'python = "%s"\nmounts = [%s]\n' "$python" "$mounts" >image.toml
}

# The profile: the laptop's job with timeouts for cold starts, and then the backend's table from standard input.
write_profile() {
    { echo "backend = \"$LAB\""; cat "$LAB_SOURCE/profile.toml" -; } >"$LAB_PROFILE"
}
