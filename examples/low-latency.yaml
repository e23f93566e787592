# One stream as fast as a node with two equal GPUs allows: both compute every layer, and a small
# model of the same family proposes tokens. Neither changes the text beyond near ties.
apiVersion: cakecluster.io/v1alpha1
kind: CakeCluster
metadata:
  name: low-latency
spec:
  model:
    id: Qwen/Qwen3-32B
  draft:
    id: Qwen/Qwen3-0.6B
  placement:
    tensorParallel: 2
