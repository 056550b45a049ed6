# Boots systemd in the guest, and checks what needs a real one: the systemd cgroup driver, and logind's shutdown lock.
# $1 is keelson, $2 holds the tests of keelson-node, and $3 may limit the seconds.
set -eu
[ -e /run/exchange/job ] || { echo "this starts and shuts down a systemd, and so runs only in the guest"; exit 1; }
work=/var/lib/keelson
mkdir -p $work/units $work/pods $work/image /run/dbus
cd $work

unit() { printf '[Unit]\nDefaultDependencies=no\n%b\n' "$2" >"units/$1"; }
service() { unit "$1.service" "Requires=dbus.socket\nAfter=dbus.socket\n[Service]\nStandardOutput=append:$work/$1.log\nExecStart=$2"; }
unit dbus.socket '[Socket]\nListenStream=/run/dbus/system_bus_socket'
service dbus '/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile --systemd-activation'
service systemd-logind /usr/lib/systemd/systemd-logind
service containerd "$(command -v containerd) --config $work/containerd.toml\nDelegate=yes"
service kubelet "$1 kubelet --config $work/kubelet.yaml --root-dir $work/kubelet --node-ip 127.0.0.1 --hostname-override n"
service check "/bin/sh -c 'sh -eux $work/check $2; echo \$\$? >$work/status'"
unit test.target 'Wants=dbus.service systemd-logind.service containerd.service check.service'
# All that powering off does here is to note what the pod had said by then.
service off "/bin/cp $work/said $work/said-before-off"
unit poweroff.target 'Wants=off.service'

cat >containerd.toml <<END
version = 2
root = "$work/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:1"
disable_apparmor = true
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options = { SystemdCgroup = true } }
END
cat >kubelet.yaml <<END
cgroupDriver: systemd
staticPodPath: pods
resolvConf: ""
evictionHard: {}
imageGCHighThresholdPercent: 100
shutdownGracePeriod: 60s
authorization: {mode: AlwaysAllow}
authentication: {anonymous: {enabled: true}}
END
cat >pods/pod.yaml <<END
apiVersion: v1
kind: Pod
metadata: {name: p}
spec:
  hostNetwork: true
  volumes: [{name: work, hostPath: {path: $work}}]
  containers:
    - name: main
      image: localhost/busybox:1
      command: [/busybox, sh, -c, "trap '/busybox sleep 1; echo bye >/work/said; exit' TERM; : >/work/said; /busybox sleep 999 & wait"]
      resources: {requests: {cpu: 100m}, limits: {cpu: 900m, memory: 64Mi}}
      volumeMounts: [{name: work, mountPath: /work}]
END

tar -cf image/layer.tar -C "$(dirname "$(command -v busybox)")" busybox
cat >image/config.json <<END
{"architecture": "amd64", "os": "linux", "config": {"Entrypoint": ["/busybox", "sleep", "999"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <image/layer.tar | cut -c-64)"]}}
END
echo '[{"Config": "config.json", "RepoTags": ["localhost/busybox:1"], "Layers": ["layer.tar"]}]' >image/manifest.json
tar -cf image.tar -C image layer.tar config.json manifest.json

cat >check <<'END'
cd /var/lib/keelson
await() { set +x; for _ in $(seq 300); do if eval "$1"; then set -x; return; fi; sleep 0.5; done; echo "never: $1"; false; }
await '[ -S /run/containerd/containerd.sock ]'
systemctl start kubelet
ctr -n k8s.io images import image.tar
"$1" systemd_knows --nocapture 2>&1 | tee tested
grep -q '1 passed' tested && ! grep -q skipped tested || exit 1
await '[ -e said ]'

slice=$(cd /sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice && echo kubepods-burstable-pod*.slice)
pod=/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice/$slice
[ "$(systemctl show --value -p MemoryMax "$slice") $(cat "$pod/memory.max" "$pod/cpu.max" | xargs)" = "67108864 67108864 90000 100000" ]
[ "$(ls -d "$pod"/cri-containerd-*.scope | wc -l)" = 2 ]

logind() { verb=$1; shift; busctl "$verb" org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager "$@"; }
await 'logind call ListInhibitors | grep -q kubelet'
[ "$(logind get-property InhibitDelayMaxUSec)" = "t 60000000" ]
logind call PowerOff b false
await '[ -s said-before-off ] && [ ! -e "$pod" ]'
grep -q 'the machine may shut down' kubelet.log
END

container=other SYSTEMD_UNIT_PATH=$work/units:/run/systemd/transient SYSTEMD_GENERATOR_PATH=/none \
  unshare --pid --fork --mount-proc /usr/lib/systemd/systemd --system --unit=test.target >systemd.log 2>&1 &
for _ in $(seq "${3:-400}"); do [ -s status ] && break; sleep 1; done
tail -n 30 check.log kubelet.log
[ "$(cat status)" = 0 ] || { tail -n 15 systemd.log systemd-logind.log dbus.log containerd.log; exit 1; }
