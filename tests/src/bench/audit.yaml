# Logs every write by vramshare's service accounts, and nothing else.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    userGroups: ["system:serviceaccounts:vramshare-system"]
    verbs: [create, update, patch, delete, deletecollection]
