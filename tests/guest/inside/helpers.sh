# shellcheck shell=bash
# Shared by the scenarios.

subtree=/sys/fs/cgroup/$JAILER_TEST_HOST
# shellcheck disable=SC2034
as_user=(setpriv --reuid "$USER" --regid "$USER" --init-groups --)

# Moves this process to $subtree/leaf. $subtree itself stays empty, as one that hands out controllers must.
enter_leaf() {
    mkdir -p "$subtree/leaf"
    echo "+cpu +memory +pids" >/sys/fs/cgroup/cgroup.subtree_control
    echo "+cpu +memory +pids" >"$subtree/cgroup.subtree_control"
    echo $$ >"$subtree/leaf/cgroup.procs"
}
