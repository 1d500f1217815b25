# The daemon can act only in this namespace. Keep secrets and other pods out of it.
apiVersion: v1
kind: Namespace
metadata:
  name: langbox-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: langbox, namespace: langbot}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: langbox, namespace: langbox-sandboxes}
rules:
  - {apiGroups: [''], resources: [pods], verbs: [create, delete, list, watch]}
  # An exec over WebSocket is a GET. Newer API servers also ask for create.
  - {apiGroups: [''], resources: [pods/exec], verbs: [get, create]}
  # Events say why a pod does not start.
  - {apiGroups: [''], resources: [events], verbs: [list]}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    resourceNames: [langbox-off, langbox-filtered, langbox-open]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: langbox, namespace: langbox-sandboxes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: langbox}
subjects:
  - {kind: ServiceAccount, name: langbox, namespace: langbot}
---
# The daemon reads the cluster's own addresses, to close them to sandboxes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: langbox}
rules:
  - {apiGroups: [''], resources: [nodes], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: langbox}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: langbox}
subjects:
  - {kind: ServiceAccount, name: langbox, namespace: langbot}
