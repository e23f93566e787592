# Two models behind one Service. One GPU is enough: each gives way when the other has requests.
#   kubectl create secret generic api --from-literal=key="$(openssl rand -hex 32)"
#   kubectl apply -f examples/gateway/models.yaml
#   kubectl port-forward service/models 8080
apiVersion: cakecluster.io/v1alpha1
kind: CakeGateway
metadata:
  name: models
spec:
  api:
    keySecretRef: {name: api}
---
apiVersion: cakecluster.io/v1alpha1
kind: CakeCluster
metadata:
  name: chat
spec:
  model:
    id: Qwen/Qwen3-4B
  idleSeconds: 600
---
apiVersion: cakecluster.io/v1alpha1
kind: CakeCluster
metadata:
  name: coder
spec:
  model:
    id: Qwen/Qwen2.5-Coder-3B-Instruct
  idleSeconds: 600
