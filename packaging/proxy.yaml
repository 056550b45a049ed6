# Keelson's service proxy alone, in place of kube-proxy in any cluster. `keelson proxy-image` builds the image.
# The proxy cannot reach the API through a Service before it runs, so first give it the server's own address:
#
#   kubectl -n kube-system create configmap keelson-proxy --from-literal=apiHost=192.168.1.10 \
#     --from-literal=apiPort=6443 --from-literal=clusterCIDR=10.244.0.0/16 --from-literal=mode=ebpf
#
# If the network plugin enforces NetworkPolicy, add --network-policy=false to the arguments below.
apiVersion: v1
kind: ServiceAccount
metadata: {name: keelson-proxy, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: keelson-proxy}
rules:
  - {apiGroups: [""], resources: [endpoints, namespaces, pods, services], verbs: [list, watch]}
  # The proxy reports its mode, and answers `keelson proxy` commands, in its Node's annotations.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies, servicecidrs], verbs: [list, watch]}
  - {apiGroups: ["", events.k8s.io], resources: [events], verbs: [create, patch, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: keelson-proxy}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-proxy}
subjects:
  - {kind: ServiceAccount, name: keelson-proxy, namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: keelson-proxy, namespace: kube-system}
spec:
  selector:
    matchLabels: {k8s-app: keelson-proxy}
  template:
    metadata:
      labels: {k8s-app: keelson-proxy}
    spec:
      serviceAccountName: keelson-proxy
      priorityClassName: system-node-critical
      hostNetwork: true
      # To find the open connections of pods when eBPF mode is left.
      hostPID: true
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      # The kernel carries on without the proxy, so there is nothing to wait for.
      terminationGracePeriodSeconds: 1
      containers:
        - name: proxy
          image: localhost/keelson/proxy:0.1.0
          imagePullPolicy: IfNotPresent
          args: ["--hostname-override=$(NODE)", "--cluster-cidr=$(CLUSTER_CIDR)", "--proxy-mode=$(MODE)"]
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: KUBERNETES_SERVICE_HOST, valueFrom: {configMapKeyRef: {name: keelson-proxy, key: apiHost}}}
            - {name: KUBERNETES_SERVICE_PORT, valueFrom: {configMapKeyRef: {name: keelson-proxy, key: apiPort}}}
            - {name: CLUSTER_CIDR, valueFrom: {configMapKeyRef: {name: keelson-proxy, key: clusterCIDR}}}
            - {name: MODE, valueFrom: {configMapKeyRef: {name: keelson-proxy, key: mode}}}
          securityContext: {privileged: true}
          readinessProbe:
            httpGet: {path: /healthz, port: 10256}
          livenessProbe:
            httpGet: {path: /livez, port: 10256}
          volumeMounts:
            - {name: bpf, mountPath: /sys/fs/bpf}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
      volumes:
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
