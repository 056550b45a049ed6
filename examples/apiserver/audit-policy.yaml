# keelson apiserver --audit-policy-file=audit-policy.yaml --audit-log-path=/var/log/keelson/audit.log
#
# The first rule that matches a request decides.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
omitManagedFields: true
rules:
  # Heartbeats and health checks would drown all else.
  - level: None
    resources: [{group: coordination.k8s.io, resources: [leases]}]
  - level: None
    nonResourceURLs: [/healthz*, /livez*, /readyz*]
  # Who touched a secret or a token, but never what is in it.
  - level: Metadata
    resources:
      - {group: "", resources: [secrets, serviceaccounts/token]}
      - {group: authentication.k8s.io, resources: [tokenreviews]}
  - level: RequestResponse
    verbs: [create, update, patch, delete, deletecollection]
  - level: Metadata
