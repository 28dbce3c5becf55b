# All that trainquake needs in the namespace where its pods run:
#   kubectl apply --namespace NAMESPACE --filename containers/kubernetes-role.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: trainquake
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: trainquake
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, delete]
  # The channel to each agent. A WebSocket is opened with GET; newer servers ask for create as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # host-loss
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: trainquake
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: trainquake
subjects:
  - kind: ServiceAccount
    name: trainquake
