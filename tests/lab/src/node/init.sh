#!/bin/sh
# The node's first process, in namespaces of its own. $1 names the cgroup v1 hierarchies, and is empty on v2.
# NODE_NUMBER is 1 for the node that has the control plane, and 2 for the one that may join it.
set -eu
mount -t proc proc /proc
hostname "$NODE_NAME"
address=192.0.2.$NODE_NUMBER
for path in /run /var/lib /var/log; do mount -t tmpfs tmpfs $path; done
mount --bind /dev/null /dev/kmsg
mount -t sysfs -o ro sysfs /sys

if [ -z "$1" ]; then
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir /sys/fs/cgroup/node
  echo 0 >/sys/fs/cgroup/node/cgroup.procs
  sed -E 's/([^ ]+)/+\1/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
else
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for hierarchy in $1; do
    mkdir "/sys/fs/cgroup/${hierarchy#name=}"
    mount -t cgroup -o "$hierarchy" cgroup "/sys/fs/cgroup/${hierarchy#name=}"
  done
fi

# The kubelet wants these set for the whole machine. It is shown files that say so, and the kernel keeps its own.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp /run/sysctl.XXXXXX)
  echo "${setting#*=}" >"$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

ip link set lo up
# With a redirect a pod would remember one CNF replica, and not follow the node's route to the next.
for interface in all default; do echo 0 >/proc/sys/net/ipv4/conf/$interface/send_redirects; done
ip link add node0 address "02:00:00:00:01:0$NODE_NUMBER" up type bridge
ip address add "$address/24" dev node0
ip route add 10.96.0.0/24 dev node0
if [ "$NODE_NUMBER" = 1 ]; then
  # A bridge with no address of its own changes it as pods come and go.
  ip link add cni0 address 02:00:00:00:00:01 up type bridge
  ip address add 10.244.0.1/24 dev cni0
fi

start() {
  "$@" >"/var/log/$1.log" 2>&1 </dev/null &
}

start containerd --config=containerd.toml
if [ "$NODE_NUMBER" = 1 ]; then
  start etcd --data-dir=/var/lib/etcd --unsafe-no-fsync
  start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=192.0.2.1 \
    --cert-dir=. --token-auth-file=tokens.csv --authorization-mode=RBAC \
    --service-account-key-file=accounts.pub --service-account-signing-key-file=accounts.key \
    --service-account-issuer=https://lab.invalid --service-cluster-ip-range=10.96.0.0/24 \
    --kubelet-preferred-address-types=InternalIP --allow-privileged
fi
until kubectl get --raw /readyz >/dev/null 2>&1; do
  # Gives up once the caller has.
  if timeout 0.5 cat >/dev/null; then exit 1; fi
done

start kubectl proxy --unix-socket=/run/api.sock
start kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --node-ip="$address"
if [ "$NODE_NUMBER" = 1 ]; then
  start kube-scheduler --kubeconfig=kubeconfig --leader-elect=false --secure-port=0
  start kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
    --root-ca-file=apiserver.crt --service-account-private-key-file=accounts.key \
    --node-monitor-grace-period=25s
fi
# With the zeros it leaves the machine's connection tracking as it is.
start kube-proxy --kubeconfig=kubeconfig --cluster-cidr=10.244.0.0/16 --oom-score-adj=0 --conntrack-max-per-core=0 \
  --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0

# While it waits for this, the shell also reaps the node's orphans.
cat >/dev/null
