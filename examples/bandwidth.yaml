# A pod that may receive 8 Mbit/s and send 16 Mbit/s. The image comes from `keelson demo`.
apiVersion: v1
kind: Pod
metadata:
  name: limited
  annotations:
    kubernetes.io/ingress-bandwidth: 8M
    kubernetes.io/egress-bandwidth: 16M
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/keelson/demo:1
      args: [sh, -c, "/busybox head -c 500000 /dev/zero >/index.html; exec /busybox httpd -f -p 8080"]
      readinessProbe:
        tcpSocket: {port: 8080}
        periodSeconds: 1
