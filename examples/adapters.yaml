# A model and two LoRA adapters of it. A request's `model` is `dpo`, `sql`, or else the base model.
# Edit the list while the cluster serves: only the master is replaced.
apiVersion: cakecluster.io/v1alpha1
kind: CakeCluster
metadata:
  name: tuned
spec:
  model:
    volume:
      persistentVolumeClaim: {claimName: training}
      subPath: base  # A copy of the model that the adapters were trained on.
  adapters:
    - {name: dpo, subPath: outputs/dpo/adapter}  # What recipes/dpo.yaml saves.
    - {name: sql, id: your-org/sql-lora}
