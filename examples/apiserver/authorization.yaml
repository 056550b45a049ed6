# For `keelson apiserver --authorization-config`. A webhook has the first word on what users do in kube-system.
apiVersion: apiserver.config.k8s.io/v1
kind: AuthorizationConfiguration
authorizers:
  - type: Webhook
    name: guard
    webhook:
      connectionInfo:
        type: KubeConfigFile
        kubeConfigFile: /etc/keelson/webhook.kubeconfig
      subjectAccessReviewVersion: v1
      timeout: 3s
      # While the webhook is down, what it would be asked about is refused.
      failurePolicy: Deny
      matchConditionSubjectAccessReviewVersion: v1
      matchConditions:
        - expression: has(request.resourceAttributes)
        - expression: request.resourceAttributes.namespace == 'kube-system'
        - expression: "!request.user.startsWith('system:')"
  - type: Node
    name: node
  - type: RBAC
    name: rbac
