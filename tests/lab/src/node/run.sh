#!/bin/sh
# Runs a node until standard input closes, and then removes all that it made. The working folder holds its files.
set -eu
folder=$PWD
name=sdewan-node-$$
handed_down=/sys/fs/cgroup/cgroup.subtree_control
# The cgroup v2 controllers that the root hands down only for the node's sake. systemd leaves out those it has no use for.
borrowed=

if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  # A v2 cgroup that has processes cannot hand controllers down, so the node's cannot lie below our own.
  for controller in cpu cpuset memory pids; do
    grep -qw $controller "$handed_down" || borrowed="$borrowed $controller"
  done
  hierarchies=
  cgroups=/sys/fs/cgroup/$name
else
  hierarchies=$(sed -nE 's/^[0-9]+:([^:]+):.*/\1/p' /proc/self/cgroup)
  cgroups=$(sed -nE "s#^[0-9]+:(name=)?([^:]+):(.*)#/sys/fs/cgroup/\\2\\3/$name#p" /proc/self/cgroup)
fi

clean_up() {
  for cgroup in $cgroups; do
    # The kernel frees a cgroup a moment after its last process.
    for _ in $(seq 50); do
      if [ ! -d "$cgroup" ] || find "$cgroup" -depth -type d -delete 2>/dev/null; then break; fi
      sleep 0.1
    done
  done
  # The kernel refuses this if something else has come to use the controller meanwhile.
  for controller in $borrowed; do echo "-$controller" >"$handed_down" 2>/dev/null || true; done
  rm -rf "$folder"
}
trap clean_up EXIT

for controller in $borrowed; do
  echo "+$controller" >"$handed_down" || {
    echo "the root cgroup cannot hand down $controller; run the node's tests on the host and not in a container," \
      "and see that /sys/fs/cgroup/cgroup.controllers lists it" >&2
    exit 1
  }
done

for cgroup in $cgroups; do
  mkdir "$cgroup"
  for file in cpuset.cpus cpuset.mems; do
    if [ -n "$hierarchies" ] && [ -e "$cgroup/$file" ]; then cat "$cgroup/../$file" >"$cgroup/$file"; fi
  done
  # By default the whole node would weigh as much as one process beside it, and starve on a busy machine.
  if [ -e "$cgroup/cpu.shares" ]; then echo 4096 >"$cgroup/cpu.shares"; fi
  if [ -e "$cgroup/cpu.weight" ]; then echo 400 >"$cgroup/cpu.weight"; fi
done

# Every process, mount and interface of the node ends with its first process.
# That process alone joins the cgroups, since on v2 whatever is in one must move on before controllers are handed down.
# shellcheck disable=SC2016
unshare --ipc --mount --net --pid --uts --fork --kill-child sh -ec '
  read -r id _ </proc/self/stat
  echo "$id" >pid
  for cgroup in $0; do echo 0 >"$cgroup/cgroup.procs"; done
  exec unshare --cgroup sh init.sh "$1"' "$cgroups" "$hierarchies"
