# shellcheck shell=bash
# The lab's own cgroups, under cgroup v1 (with or without a unified tree beside it) and under v2.

has_only_v2() { [ "$(stat -fc %T /sys/fs/cgroup)" = cgroup2fs ]; }

make_cgroups() {
    local group=trainquake-lab-${LAB_HOME##*/} list=$LAB_HOME/cgroups
    if has_only_v2; then
        # A v2 cgroup with processes in it, as ours is, cannot hand controllers down. So this goes at the top.
        mkdir -p "/sys/fs/cgroup/$group"
        echo "v2 /sys/fs/cgroup/$group" >"$list"
        return
    fi
    # Children of our own cgroups, so that our limits hold in the lab too.
    while IFS=: read -r _ controllers own; do
        local tree=${controllers#name=} parent
        parent=/sys/fs/cgroup/${tree:-unified}$own
        [ -d "$parent" ] || continue
        mkdir -p "$parent/$group"
        echo "${controllers:-unified} $parent/$group" >>"$list"
        if [ "$controllers" = cpuset ]; then
            cat "$parent/cpuset.cpus" >"$parent/$group/cpuset.cpus"
            cat "$parent/cpuset.mems" >"$parent/$group/cpuset.mems"
        fi
    done </proc/self/cgroup
}

join_cgroups() {
    while read -r controllers path; do
        [ "$controllers" != v2 ] || [ "${1:-}" = new ] || path=$path/lab
        echo $$ >"$path/cgroup.procs"
    done <"$LAB_HOME/cgroups"
}

# Inside the lab, where its cgroups are the top ones.
mount_cgroups() {
    if grep -q '^v2 ' "$LAB_HOME/cgroups"; then
        mount -t cgroup2 none /sys/fs/cgroup
        mkdir /sys/fs/cgroup/lab
        return
    fi
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r controllers _; do
        local tree=/sys/fs/cgroup/${controllers#name=}
        mkdir "$tree"
        case $controllers in
            unified) mount -t cgroup2 none "$tree" ;;
            name=*) mount -t cgroup -o "none,$controllers" none "$tree" ;;
            *) mount -t cgroup -o "$controllers" none "$tree" ;;
        esac
    done <"$LAB_HOME/cgroups"
}

# Under v2, once the lab is running: only a cgroup with no process of its own can hand its controllers down.
hand_down_controllers() {
    local controllers path pid
    read -r controllers path <"$LAB_HOME/cgroups"
    [ "$controllers" = v2 ] || return 0
    while read -r pid; do echo "$pid" >"$path/lab/cgroup.procs"; done <"$path/cgroup.procs"
    sed 's/[^ ][^ ]*/+&/g' "$path/cgroup.controllers" >"$path/cgroup.subtree_control"
}

remove_cgroups() {
    [ -f "$LAB_HOME/cgroups" ] || return 0
    while read -r _ path; do
        # A cgroup stays busy for a moment after its last process has been killed.
        for _ in $(seq 100); do
            [ -d "$path" ] || break
            find "$path" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
        done
        [ ! -d "$path" ] || { echo "lab: $path is still in use" >&2; return 1; }
    done <"$LAB_HOME/cgroups"
}
