# A valid object of every stored kind, using as many of its fields as one object can. Tests break them one at a time.
apiVersion: v1
kind: Pod
metadata:
  name: sample
  labels: {app: web, example.com/tier: front}
  annotations: {note: text}
  finalizers: [example.com/hold]
spec:
  activeDeadlineSeconds: 600
  restartPolicy: OnFailure
  dnsPolicy: None
  dnsConfig: {nameservers: [192.0.2.53], searches: [example.com], options: [{name: ndots, value: "2"}]}
  hostname: host
  subdomain: sub
  hostAliases: [{ip: 192.0.2.1, hostnames: [alias.example.com]}]
  nodeSelector: {disk: fast}
  os: {name: linux}
  readinessGates: [{conditionType: example.com/ready}]
  schedulingGates: [{name: example.com/wait}]
  securityContext:
    runAsUser: 1000
    fsGroup: 1000
    fsGroupChangePolicy: Always
    supplementalGroups: [5]
    seccompProfile: {type: Localhost, localhostProfile: profile.json}
    sysctls: [{name: net.ipv4.tcp_syncookies, value: "1"}]
  tolerations: [{key: spot, operator: Equal, value: "true", effect: NoExecute, tolerationSeconds: 5}]
  topologySpreadConstraints:
    - {maxSkew: 1, minDomains: 2, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, nodeTaintsPolicy: Honor,
       labelSelector: {matchLabels: {team: a}}, matchLabelKeys: [app]}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: zone, operator: In, values: [a]}, {key: cores, operator: Gt, values: ["4"]}]
            matchFields: [{key: metadata.name, operator: NotIn, values: [old]}]
      preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 5, preference: {matchExpressions: [{key: gpu, operator: Exists}]}}
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - {topologyKey: zone, namespaces: [other], matchLabelKeys: [app],
           labelSelector: {matchExpressions: [{key: team, operator: In, values: [a]}]}}
  initContainers:
    - {name: setup, image: "tools:1"}
    - {name: sidecar, image: tools, restartPolicy: Always, startupProbe: {grpc: {port: 9000}}}
  containers:
    - name: main
      image: "web:1"
      imagePullPolicy: Never
      terminationMessagePolicy: File
      ports: [{name: http, containerPort: 8080, hostPort: 80, protocol: TCP}]
      resources:
        requests: {cpu: 100m, example.com/gpu: "1"}
        limits: {cpu: "1", memory: 64Mi, example.com/gpu: "1"}
      resizePolicy: [{resourceName: cpu, restartPolicy: NotRequired}]
      env:
        - {name: PLAIN, value: text}
        - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: 1m}}}
        - {name: KEY, valueFrom: {secretKeyRef: {name: credentials, key: key}}}
      envFrom: [{prefix: APP_, configMapRef: {name: settings}}]
      livenessProbe: {httpGet: {port: http, scheme: HTTP, httpHeaders: [{name: X-Probe, value: "1"}]}, periodSeconds: 5}
      readinessProbe: {tcpSocket: {port: 8080}, successThreshold: 2}
      lifecycle: {postStart: {exec: {command: ["true"]}}, preStop: {sleep: {seconds: 3}}}
      securityContext: {allowPrivilegeEscalation: false, runAsGroup: 1000, appArmorProfile: {type: RuntimeDefault}}
      volumeMounts:
        - {name: scratch, mountPath: /scratch, subPath: part, mountPropagation: None}
        - {name: host, mountPath: /host, readOnly: true, recursiveReadOnly: IfPossible}
      volumeDevices: [{name: disk, devicePath: /dev/disk}]
  volumes:
    - {name: scratch, emptyDir: {sizeLimit: 1Gi}}
    - {name: host, hostPath: {path: /srv, type: Directory}}
    - {name: disk, persistentVolumeClaim: {claimName: disk}}
    - {name: keys, secret: {secretName: keys, defaultMode: 256, items: [{key: key, path: key.pem, mode: 256}]}}
    - {name: share, nfs: {server: files.example.com, path: /export}}
    - name: about
      downwardAPI:
        items:
          - {path: labels, fieldRef: {fieldPath: metadata.labels}}
          - {path: memory, resourceFieldRef: {containerName: main, resource: limits.memory}}
    - name: mixed
      projected:
        sources:
          - configMap: {name: files, items: [{key: a, path: a}]}
          - serviceAccountToken: {path: token, audience: vault, expirationSeconds: 600}
    - name: temporary
      ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: sample}
template: {spec: {containers: [{name: main, image: web}]}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sample}
spec:
  replicas: 0
  minReadySeconds: 5
  progressDeadlineSeconds: 60
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 50%}}
  selector: {matchLabels: {app: deployment}}
  template: {metadata: {labels: {app: deployment}}, spec: {restartPolicy: Always, containers: [{name: main, image: web}]}}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: sample}
spec:
  replicas: 0
  selector: {matchExpressions: [{key: app, operator: In, values: [set]}]}
  template: {metadata: {labels: {app: set}}, spec: {containers: [{name: main, image: web}]}}
---
apiVersion: v1
kind: ReplicationController
metadata: {name: sample}
spec:
  replicas: 0
  selector: {app: controller}
  template: {metadata: {labels: {app: controller}}, spec: {containers: [{name: main, image: web}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: sample}
spec:
  replicas: 0
  serviceName: db
  podManagementPolicy: Parallel
  ordinals: {start: 1}
  updateStrategy: {type: RollingUpdate, rollingUpdate: {partition: 1}}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec: {containers: [{name: main, image: db, volumeMounts: [{name: data, mountPath: /data}]}]}
  volumeClaimTemplates:
    - {metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: sample}
spec:
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 2}}
  selector: {matchLabels: {app: agent}}
  template: {metadata: {labels: {app: agent}}, spec: {nodeSelector: {disk: fast}, containers: [{name: main, image: agent}]}}
---
apiVersion: apps/v1
kind: ControllerRevision
metadata: {name: sample}
revision: 1
data: {spec: {}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: sample}
spec:
  suspend: true
  completionMode: Indexed
  completions: 4
  parallelism: 2
  backoffLimitPerIndex: 1
  maxFailedIndexes: 2
  ttlSecondsAfterFinished: 60
  successPolicy: {rules: [{succeededIndexes: "0,2-3", succeededCount: 1}]}
  podFailurePolicy:
    rules:
      - {action: FailIndex, onExitCodes: {containerName: main, operator: In, values: [1, 42]}}
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
  template: {metadata: {labels: {app: job}}, spec: {restartPolicy: Never, containers: [{name: main, image: task}]}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: sample}
spec:
  schedule: "0 0 1 1 *"
  timeZone: UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 30
  jobTemplate: {spec: {template: {spec: {restartPolicy: OnFailure, containers: [{name: main, image: task}]}}}}
---
apiVersion: v1
kind: Service
metadata: {name: sample}
spec:
  type: LoadBalancer
  clusterIP: 10.96.7.7
  ipFamilies: [IPv4]
  ipFamilyPolicy: SingleStack
  selector: {app: none}
  externalIPs: [192.0.2.7]
  externalTrafficPolicy: Local
  healthCheckNodePort: 30700
  loadBalancerClass: example.com/balancer
  loadBalancerSourceRanges: [192.0.2.0/24]
  sessionAffinity: ClientIP
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}}
  trafficDistribution: PreferClose
  ports:
    - {name: http, port: 80, targetPort: http, nodePort: 30701, appProtocol: http}
    - {name: dns, port: 53, protocol: UDP, nodePort: 30702}
---
apiVersion: v1
kind: Endpoints
metadata: {name: listed}
subsets:
  - addresses: [{ip: 192.0.2.1, hostname: a, nodeName: node}]
    ports: [{name: http, port: 80, protocol: TCP}, {name: https, port: 443}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: sample}
addressType: IPv4
endpoints: [{addresses: [192.0.2.1], hostname: a, nodeName: node, hints: {forZones: [{name: a}]}}]
ports: [{name: http, port: 80, protocol: TCP}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: sample
  ownerReferences: [{apiVersion: example.com/v1, kind: Owner, name: owner, uid: "1", controller: true}]
immutable: true
data: {a.txt: text}
binaryData: {b.bin: AAEC}
---
apiVersion: v1
kind: Secret
metadata: {name: sample}
type: kubernetes.io/tls
data: {tls.crt: AAEC}
stringData: {tls.key: text}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: sample}
imagePullSecrets: [{name: registry}]
---
apiVersion: v1
kind: Namespace
metadata: {name: sample, labels: {pod-security.kubernetes.io/enforce: baseline, pod-security.kubernetes.io/enforce-version: v1.30}}
spec: {finalizers: [example.com/hold]}
---
apiVersion: v1
kind: Node
metadata: {name: sample, labels: {node-role.kubernetes.io/worker: ""}}
spec: {podCIDR: 10.244.77.0/24, providerID: "cloud://1", unschedulable: true, taints: [{key: spot, value: "1", effect: NoSchedule}]}
status: {capacity: {cpu: "2"}, addresses: [{type: InternalIP, address: 192.0.2.9}]}
---
apiVersion: v1
kind: Event
metadata: {name: sample}
involvedObject: {kind: Pod, namespace: default, name: sample, fieldPath: "spec.containers{main}"}
source: {component: kubelet, host: node}
type: Normal
reason: Started
message: Started container
count: 2
---
apiVersion: events.k8s.io/v1
kind: Event
metadata: {name: newer}
regarding: {kind: Pod, namespace: default, name: sample}
eventTime: "2026-01-01T00:00:00.000000Z"
series: {count: 2, lastObservedTime: "2026-01-02T00:00:00.000000Z"}
reportingController: example.com/scheduler
reportingInstance: one
type: Warning
action: Scheduling
reason: Failed
note: No node fits
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: sample}
spec:
  accessModes: [ReadWriteOncePod]
  storageClassName: manual
  volumeMode: Block
  resources: {requests: {storage: 1Gi}}
  selector: {matchLabels: {disk: fast}}
  dataSource: {kind: PersistentVolumeClaim, name: original}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: sample}
spec:
  accessModes: [ReadWriteOnce, ReadOnlyMany]
  capacity: {storage: 1Gi}
  persistentVolumeReclaimPolicy: Retain
  storageClassName: local
  local: {path: /srv/disk}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]}}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: sample}
provisioner: example.com/disks
parameters: {speed: fast}
reclaimPolicy: Retain
volumeBindingMode: WaitForFirstConsumer
allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [a]}]}]
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata: {name: sample}
driverName: disks.example.com
parameters: {speed: fast}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: disks.example.com}
spec: {attachRequired: false, fsGroupPolicy: File, volumeLifecycleModes: [Ephemeral], tokenRequests: [{audience: vault}]}
---
apiVersion: storage.k8s.io/v1
kind: CSINode
metadata: {name: sample}
spec: {drivers: [{name: disks.example.com, nodeID: "1", allocatable: {count: 4}}]}
---
apiVersion: storage.k8s.io/v1
kind: CSIStorageCapacity
metadata: {name: sample}
storageClassName: sample
capacity: 1Ti
nodeTopology: {matchLabels: {zone: a}}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttachment
metadata: {name: sample}
spec: {attacher: disks.example.com, nodeName: node, source: {persistentVolumeName: sample}}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: sample}
value: 100
preemptionPolicy: Never
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: sample}
spec: {minAvailable: 50%, selector: {matchLabels: {app: none}}, unhealthyPodEvictionPolicy: AlwaysAllow}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: sample}
spec: {holderIdentity: one, leaseDurationSeconds: 15, leaseTransitions: 1}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: sample}
handler: sandboxed
overhead: {podFixed: {memory: 32Mi}}
scheduling: {nodeSelector: {sandbox: "true"}, tolerations: [{key: sandbox, operator: Exists}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: sample}
rules: [{verbs: [get], apiGroups: [""], resources: [pods], resourceNames: [sample]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "example:sample"}
rules: [{verbs: [get], nonResourceURLs: [/metrics]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sample}
roleRef: {kind: Role, name: sample}
subjects: [{kind: User, name: ann}, {kind: ServiceAccount, name: sample}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sample}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "example:sample"}
subjects: [{kind: Group, name: staff}, {kind: ServiceAccount, namespace: default, name: sample}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: sample}
spec:
  ingressClassName: sample
  defaultBackend: {service: {name: web, port: {name: http}}}
  tls: [{hosts: ["*.example.com"], secretName: certificate}]
  rules:
    - host: www.example.com
      http: {paths: [{path: /api, pathType: Prefix, backend: {service: {name: api, port: {number: 80}}}}]}
---
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: sample}
spec: {controller: example.com/ingress, parameters: {apiGroup: example.com, kind: Settings, name: settings}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: sample}
spec:
  podSelector: {matchLabels: {app: web}}
  ingress: [{from: [{namespaceSelector: {matchLabels: {team: a}}}], ports: [{port: 80, endPort: 90}]}]
  egress: [{to: [{ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.0/28]}}]}]
---
apiVersion: networking.k8s.io/v1
kind: ServiceCIDR
metadata: {name: sample}
spec: {cidrs: [10.97.0.0/24]}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: sample}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: absent}
  minReplicas: 2
  maxReplicas: 4
  metrics:
    - {type: Pods, pods: {metric: {name: requests}, target: {type: AverageValue, averageValue: "10"}}}
    - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}
  behavior: {scaleDown: {stabilizationWindowSeconds: 60, policies: [{type: Pods, value: 1, periodSeconds: 30}]}}
---
apiVersion: autoscaling/v1
kind: HorizontalPodAutoscaler
metadata: {name: older}
spec: {scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: absent}, maxReplicas: 4, targetCPUUtilizationPercentage: 50}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets, shortNames: [wg], categories: [toys]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}, scale: {specReplicasPath: .spec.size, statusReplicasPath: .status.size}}
      additionalPrinterColumns: [{name: Size, type: integer, jsonPath: .spec.size}]
      selectableFields: [{jsonPath: .spec.size}]
      schema: {openAPIV3Schema: {type: object, properties: {spec: {type: object, properties: {size: {type: integer}}}}}}
---
apiVersion: v1
kind: LimitRange
metadata: {name: sample}
spec:
  limits:
    - {type: Container, min: {cpu: 10m}, max: {cpu: "2"}, default: {memory: 64Mi}, maxLimitRequestRatio: {cpu: "10"}}
    - {type: PersistentVolumeClaim, max: {storage: 10Gi}}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: sample}
spec:
  hard: {pods: "10", limits.memory: 1Gi}
  scopes: [NotTerminating]
  scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [sample]}]}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.example.com}
spec:
  {group: example.com, version: v1, groupPriorityMinimum: 1, versionPriority: 1, service: {namespace: a, name: b}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: sample}
webhooks:
  - name: sample.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {service: {namespace: default, name: sample, path: /mutate}}
    rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/exec]}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: sample}
webhooks:
  - name: sample.example.com
    admissionReviewVersions: [v2, v1beta1]
    sideEffects: NoneOnDryRun
    clientConfig: {url: "https://127.0.0.1:8443/validate"}
    objectSelector: {matchLabels: {app: sample}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: sample}
spec:
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints: {resourceRules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]}
  matchConditions: [{name: named, expression: "request.name != ''"}]
  variables: [{name: owner, expression: params.data.owner}]
  validations: [{expression: "variables.owner != ''", messageExpression: "'no owner'", reason: Forbidden}]
  auditAnnotations: [{key: owner, valueExpression: variables.owner}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: sample}
spec:
  policyName: sample
  paramRef: {name: sample, parameterNotFoundAction: Deny}
  matchResources: {objectSelector: {matchLabels: {app: sample}}}
  validationActions: [Deny, Audit]
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: sample}
spec:
  priorityLevelConfiguration: {name: sample}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects: [{kind: Group, group: {name: staff}}]
      resourceRules: [{verbs: [list], apiGroups: [example.com], resources: [widgets], namespaces: ["*"]}]
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: sample}
spec: {type: Limited, limited: {limitResponse: {type: Queue, queuing: {queues: 16}}}}
