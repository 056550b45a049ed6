# A pod that gets one device from the device plugin of example.com/widget. Put your plugin's resource in its place, such
# as nvidia.com/gpu.
apiVersion: v1
kind: Pod
metadata:
  name: widget-user
spec:
  containers:
    - name: main
      image: localhost/keelson/demo:1
      args: [sh, -c, "trap exit TERM; /busybox sleep 86400 & wait"]
      resources:
        limits: {example.com/widget: 1}
