# For `keelson apiserver --admission-control-config-file`: how the server proves itself to validating webhooks.
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ValidatingAdmissionWebhook
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: WebhookAdmissionConfiguration
      # Its users are named after hosts, as in `extension.default.svc`, `*.example.com:8443` or `*`.
      kubeConfigFile: /etc/keelson/admission.kubeconfig
