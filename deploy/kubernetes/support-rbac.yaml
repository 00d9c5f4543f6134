# What `doctor --kubernetes` and `bundle --kubernetes` read. Nothing is granted until you bind a role:
#   kubectl create rolebinding raykeeper-doctor --clusterrole raykeeper-doctor --user NAME -n NAMESPACE
# Both commands work with less, and say what they could not see. Neither reads Secrets.

# Bind it in Ray's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: raykeeper-doctor
rules:
  - apiGroups: [ray.io, distributed-compute.dominodatalab.com]
    resources: [rayclusters]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/log, namespaces]
    verbs: [get]
  - apiGroups: [""]
    resources: [events, services]
    verbs: [list]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
---
# Bind it in Ray's namespace, beside raykeeper-doctor.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: raykeeper-bundle
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs, rayservices]
    verbs: [list]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, resourcequotas, limitranges]
    verbs: [list]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [list]
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list]
---
# Bind it in the operator's namespace and, on Domino, in the platform namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: raykeeper-platform
rules:
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
# Bind it in Ray's namespace, for exact versions and the files of live pods.
# raykeeper only reads with it, but its holder can run anything in any pod there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: raykeeper-exec
rules:
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
# For a bundle's nodes and CRDs. This one takes a ClusterRoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: raykeeper-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [rayclusters.ray.io, rayclusters.distributed-compute.dominodatalab.com]
    verbs: [get]
