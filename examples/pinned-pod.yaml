# A Guaranteed pod that asks for a whole CPU. It has that CPU to itself on a node with the settings of
# examples/static-cpus.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: pinned
spec:
  containers:
    - name: main
      image: localhost/keelson/demo:1
      args: [sh, -c, "trap exit TERM; /busybox sleep 86400 & wait"]
      resources:
        limits: {cpu: 1, memory: 64Mi}
