# Lets the collector record how pods end. Without it, logs are still recorded.
#   raykeeper inject ray.yaml --service-account raykeeper-collector
# A service account belongs to the whole pod, so code that runs in Ray has these rights too.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raykeeper-collector
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: raykeeper-collector
rules:
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: raykeeper-collector
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: raykeeper-collector
subjects:
  # Add any service account that your pods already run as.
  - kind: ServiceAccount
    name: raykeeper-collector
