# A chat model that takes images, an embedder and a reranker behind one Service. One GPU is enough.
#   kubectl apply -f examples/gateway/retrieval.yaml
#   kubectl port-forward service/retrieval 8080
#   curl localhost:8080/v1/embeddings --json '{"model": "embedder", "input": "Hello"}'
apiVersion: cakecluster.io/v1alpha1
kind: CakeGateway
metadata:
  name: retrieval
spec:
  selector:
    matchLabels: {app: retrieval}
---
apiVersion: cakecluster.io/v1alpha1
kind: CakeCluster
metadata:
  name: assistant
  labels: {app: retrieval}
spec:
  model:
    id: HuggingFaceTB/SmolVLM-256M-Instruct  # It starts quickly. Name a larger one for real use.
---
apiVersion: cakecluster.io/v1alpha1
kind: CakeCluster
metadata:
  name: embedder
  labels: {app: retrieval}
spec:
  model:
    id: sentence-transformers/all-MiniLM-L6-v2
  placement:
    cpuOnly: true  # Otherwise these 90 MB would take a whole GPU.
---
apiVersion: cakecluster.io/v1alpha1
kind: CakeCluster
metadata:
  name: reranker
  labels: {app: retrieval}
spec:
  model:
    id: cross-encoder/ms-marco-MiniLM-L6-v2
  placement:
    cpuOnly: true
