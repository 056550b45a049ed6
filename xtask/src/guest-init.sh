#!/busybox sh
# The guest's first process: makes the machine's files its root, runs the job there, and powers off.
set -e
/busybox mkdir -p /bin /machine /scratch /guest
/busybox --install -s /bin
export PATH=/bin
# A module that two others need is listed twice.
for module in /module-*; do insmod "$module" 2>/dev/null || true; done

mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro machine /machine
mount -t tmpfs scratch /scratch
mkdir /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/machine,upperdir=/scratch/upper,workdir=/scratch/work root /guest
mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t cgroup2 cgroup2 /guest/sys/fs/cgroup
mount -t bpf bpf /guest/sys/fs/bpf
mount -t devtmpfs dev /guest/dev
mkdir -p /guest/dev/pts /guest/dev/shm
mount -t devpts devpts /guest/dev/pts
ln -s /proc/self/fd /guest/dev/fd
# Container file systems are overlays too, and cannot lie on one.
mkdir -p /guest/var/lib/keelson
for folder in dev/shm run var/lib/keelson; do mount -t tmpfs none "/guest/$folder"; done
mkdir /guest/run/exchange
mount -t 9p -o trans=virtio,version=9p2000.L exchange /guest/run/exchange
echo +cpu +cpuset +io +memory +pids >/guest/sys/fs/cgroup/cgroup.subtree_control
ip link set lo up

exec switch_root /guest /bin/sh -c '
  sh /run/exchange/job </dev/null
  echo $? >/run/exchange/status
  sync
  busybox poweroff -f'
