# Caps the replicas of Deployments in the namespace `default` at a number that a ConfigMap gives. To see it refuse one:
#   kubectl create deployment big --image=busybox --replicas=9
apiVersion: v1
kind: ConfigMap
metadata:
  name: replica-limit
  namespace: default
data: {most: "5"}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: replica-limit
spec:
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [deployments, deployments/scale]}
  variables:
    - {name: most, expression: int(params.data.most)}
  validations:
    - expression: object.spec.?replicas.orValue(0) <= variables.most
      messageExpression: "'at most ' + string(variables.most) + ' replicas in ' + namespaceObject.metadata.name"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: replica-limit
spec:
  policyName: replica-limit
  paramRef: {name: replica-limit, parameterNotFoundAction: Deny}
  matchResources:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: default}}
  validationActions: [Deny]
