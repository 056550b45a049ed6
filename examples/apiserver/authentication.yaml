# keelson apiserver --authentication-config=authentication.yaml
apiVersion: apiserver.config.k8s.io/v1
kind: AuthenticationConfiguration
jwt:
  - issuer:
      url: https://login.example.com
      audiences: [keelson]
      # Without certificateAuthority, which holds PEM, the machine's authorities are trusted.
    claimValidationRules:
      - expression: claims.email_verified == true
        message: the address must be verified
    claimMappings:
      username: {expression: claims.email}
      groups: {claim: groups, prefix: "login:"}
      uid: {claim: sub}
      extra:
        - {key: example.com/domain, valueExpression: "claims.email.split('@')[1]"}
    userValidationRules:
      - expression: "!user.username.startsWith('system:')"
        message: names that begin with system are the cluster's own
