apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cakeclusters.cakecluster.io
spec:
  group: cakecluster.io
  scope: Namespaced
  names:
    kind: CakeCluster
    listKind: CakeClusterList
    plural: cakeclusters
    singular: cakecluster
    shortNames: [cake]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
        scale:
          specReplicasPath: .spec.replicas
          statusReplicasPath: .status.replicas
          labelSelectorPath: .status.selector
      additionalPrinterColumns:
        - {name: Model, type: string, jsonPath: .spec.model.id}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Task, type: string, jsonPath: .status.task, priority: 1}
        - {name: Replicas, type: integer, jsonPath: .spec.replicas, priority: 1}
        - {name: Stages, type: string, jsonPath: .status.readyStages}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Waiting For, type: string, jsonPath: '.status.waitingFor[0]', priority: 1}
        - {name: Endpoint, type: string, jsonPath: .status.endpoint, priority: 1}
        - name: Message
          type: string
          jsonPath: '.status.conditions[?(@.type=="Ready")].message'
          priority: 1
      # Each string and list that a rule reads has a bound: the API server estimates the cost of a
      # rule from those bounds, and refuses the whole definition if it is too high.
      schema:
        openAPIV3Schema:
          description: One model, split over unequal devices, behind an OpenAI-compatible API.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
              message: >-
                the API Service takes the cluster's name, so use at most 63 lower-case letters,
                digits and dashes, beginning with a letter
            - rule: >-
                !has(self.spec) || !has(self.spec.adapters)
                || !self.spec.adapters.exists(each, each.name == self.metadata.name)
              message: an adapter has the cluster's own name; rename it
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              description: What to serve, and where.
              type: object
              required: [model]
              x-kubernetes-validations:
                - rule: "!has(self.draft) || !has(self.draft.subPath) || has(self.model.volume)"
                  message: draft.subPath is on the model's volume; set model.volume, or use draft.id
                - rule: >-
                    !has(self.model) || !has(self.model.volume) || !has(self.model.tokenSecretRef)
                    || (has(self.draft) && has(self.draft.id))
                    || (has(self.adapters) && self.adapters.exists(each, has(each.id)))
                  message: a volume needs no Hub token; remove model.tokenSecretRef
                - rule: >-
                    !has(self.adapters) || has(self.model.volume)
                    || !self.adapters.exists(each, has(each.subPath))
                  message: an adapter's subPath is on the model's volume; set model.volume, or use its id
                - rule: >-
                    !has(self.adapters) || !has(self.model.id)
                    || !self.adapters.exists(each, each.name == self.model.id)
                  message: an adapter has the model's own name; rename it
                - rule: >-
                    !has(self.placement.cpuOnly) || !self.placement.cpuOnly || !(has(self.scaleUp)
                    || (has(self.placement.expertOffload) && self.placement.expertOffload))
                  message: placement.cpuOnly takes no GPU; remove scaleUp and placement.expertOffload
              properties:
                model:
                  description: The checkpoint to serve, from the Hugging Face Hub or a volume.
                  type: object
                  x-kubernetes-validations:
                    - rule: has(self.id) || has(self.volume)
                      message: set model.id to a Hub id, or model.volume to where the model is
                    - rule: "!(has(self.id) && has(self.volume))"
                      message: model.id and model.volume are both set; remove one
                    - rule: "!has(self.volume) || self.revision == 'main'"
                      message: a volume has no revisions; remove model.revision
                    - rule: >-
                        !has(self.volume) || !has(self.cache) || !(has(self.cache.size)
                        || has(self.cache.hostPath) || has(self.cache.storageClassName))
                      message: a volume is read in place; remove model.cache
                  properties:
                    id:
                      description: >-
                        A Hub id, such as Qwen/Qwen3-32B, or one with a GGUF variant, such as
                        unsloth/Qwen3-32B-GGUF:Q4_K_M.
                      type: string
                      maxLength: 200
                      x-kubernetes-validations:
                        - rule: self.matches(r'^\w[\w.-]*(/\w[\w.-]*(:\w[\w.-]*)?)?$')
                          message: >-
                            write a Hub id such as Qwen/Qwen3-32B or ORG/NAME:Q4_K_M; for a
                            folder, use model.volume
                    volume:
                      description: A volume that holds config.json, the tokenizer and safetensors.
                      type: object
                      x-kubernetes-validations:
                        - rule: >-
                            [has(self.persistentVolumeClaim), has(self.hostPath), has(self.nfs)]
                            .exists_one(given, given)
                          message: set exactly one of persistentVolumeClaim, hostPath and nfs
                      properties:
                        persistentVolumeClaim:
                          description: A claim. To span nodes it is ReadWriteMany or ReadOnlyMany.
                          type: object
                          required: [claimName]
                          properties:
                            claimName:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                            readOnly:
                              description: The model is mounted read-only whatever this says.
                              type: boolean
                        hostPath:
                          description: A folder on each node that placement allows.
                          type: object
                          required: [path]
                          properties:
                            path: &absolutePath
                              type: string
                              maxLength: 4096
                              x-kubernetes-validations:
                                - rule: self.startsWith('/')
                                  message: write the whole path, beginning with /
                            type: {type: string, enum: [Directory, DirectoryOrCreate]}
                        nfs:
                          description: An NFS export.
                          type: object
                          required: [server, path]
                          properties:
                            server: {type: string, minLength: 1}
                            path: *absolutePath
                            readOnly:
                              description: The model is mounted read-only whatever this says.
                              type: boolean
                        subPath: &subPath
                          description: The model's folder or GGUF file inside the volume.
                          type: string
                          maxLength: 4096
                          x-kubernetes-validations:
                            - rule: "!self.matches(r'^/|(^|/)\\.\\.(/|$)')"
                              message: write a path inside the volume, with no leading / and no ..
                    revision: &revision
                      description: A branch, tag or commit. It is resolved to a commit once.
                      type: string
                      default: main
                      minLength: 1
                      maxLength: 255
                    tokenSecretRef:
                      description: The Secret with a Hub token, for a gated or private model.
                      type: object
                      required: [name]
                      properties:
                        name: {type: string, minLength: 1}
                        key: {type: string, minLength: 1, default: token}
                    cache:
                      description: >-
                        Where workers keep what they download. Default, claims on the default
                        StorageClass, or an emptyDir if there is none.
                      type: object
                      x-kubernetes-validations:
                        - rule: "!(has(self.storageClassName) && has(self.hostPath))"
                          message: storageClassName and hostPath are both set; remove one
                        - rule: "!(has(self.size) && has(self.hostPath))"
                          message: a hostPath has no size; remove size
                      properties:
                        storageClassName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        hostPath:
                          <<: *absolutePath
                          description: A folder on each node. The cache is its subfolder cake.
                        size: &size
                          description: The size of each node's claim. The default fits the whole model.
                          x-kubernetes-int-or-string: true
                          anyOf: [{type: integer}, {type: string}]
                          maxLength: 32
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[kMGTPE]|[eE][-+]?[0-9]{1,2})?$
                          x-kubernetes-validations:
                            - rule: >-
                                type(self) == int ? self >= 1048576
                                : isQuantity(self) && !quantity(self).isLessThan(quantity('1Mi'))
                              message: write a size of at least 1Mi, with its unit, such as 24Gi
                    dtype:
                      description: The type of weights and KV cache. auto is the checkpoint's own.
                      type: string
                      default: auto
                      enum: [auto, bfloat16, float16, float32]
                    quantization:
                      description: Quantizes the weights at load, to about half (int8) or a third (int4) of their 16-bit size.
                      type: string
                      default: none
                      enum: [none, int8, int4]
                    kvCacheDtype:
                      description: int8 stores the KV cache in about half of its 16-bit size. The default, auto, uses dtype.
                      type: string
                      enum: [auto, int8]
                draft:
                  description: A small model with the same vocabulary, which proposes tokens. It does not change the output.
                  type: object
                  x-kubernetes-validations:
                    - rule: has(self.id) || has(self.subPath)
                      message: set draft.id to a Hub id, or draft.subPath to a folder on the volume
                    - rule: "!(has(self.id) && has(self.subPath))"
                      message: draft.id and draft.subPath are both set; remove one
                    - rule: "!has(self.subPath) || self.revision == 'main'"
                      message: a volume has no revisions; remove draft.revision
                  properties:
                    id:
                      description: A Hub id, such as Qwen/Qwen3-0.6B, or one with a GGUF variant. It is read with the model's token.
                      type: string
                      maxLength: 200
                      x-kubernetes-validations:
                        - rule: self.matches(r'^\w[\w.-]*(/\w[\w.-]*(:\w[\w.-]*)?)?$')
                          message: write a Hub id such as Qwen/Qwen3-0.6B; for a folder, use draft.subPath
                    revision: *revision
                    subPath:
                      <<: *subPath
                      description: The draft model's folder or GGUF file inside model.volume.
                      minLength: 1
                adapters:
                  description: LoRA adapters, which a request picks by its model. An edit here restarts no worker.
                  type: array
                  maxItems: 32
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    x-kubernetes-validations:
                      - rule: has(self.id) || has(self.subPath)
                        message: give an adapter a Hub id, or a subPath on the model's volume
                      - rule: "!(has(self.id) && has(self.subPath))"
                        message: an adapter's id and subPath are both set; remove one
                      - rule: "!has(self.subPath) || self.revision == 'main'"
                        message: a volume has no revisions; remove the adapter's revision
                    properties:
                      name:
                        description: What a request gives as its model.
                        type: string
                        maxLength: 63
                        x-kubernetes-validations:
                          - rule: self.matches('^[A-Za-z0-9][A-Za-z0-9._:/-]*$')
                            message: name an adapter with a letter or digit, and up to 62 more letters, digits or ._:/-
                      id:
                        description: A Hub id. It is read with the model's token.
                        type: string
                        maxLength: 200
                        x-kubernetes-validations:
                          - rule: self.matches(r'^\w[\w.-]*/\w[\w.-]*$')
                            message: write a Hub id such as org/sql-lora; for a folder, use subPath
                      revision:
                        <<: *revision
                        pattern: ^[^\x00-\x1f]*$
                      subPath:
                        <<: *subPath
                        pattern: ^[^\x00-\x1f]*$
                        description: The adapter's folder inside model.volume.
                        minLength: 1
                context:
                  description: The longest request in tokens. By default, as long as the KV cache and the model allow.
                  type: integer
                  format: int32
                  minimum: 1
                concurrency:
                  description: How many requests the KV cache must hold at once, each of context tokens, or of 4096 if that is not set.
                  type: integer
                  format: int32
                  default: 4
                  minimum: 1
                replicas:
                  description: The number of complete pipelines behind the Service. 0 frees the GPUs.
                  type: integer
                  format: int32
                  default: 1
                  minimum: 0
                idleSeconds:
                  description: Behind a CakeGateway, frees the GPUs after this long without a request, or sooner for a cluster that has requests. The next request wakes it.
                  type: integer
                  format: int32
                  minimum: 1
                placement:
                  description: Which devices to use. Any edit here, except of the grace period, replans from scratch.
                  type: object
                  default: {}
                  properties:
                    objective:
                      description: >-
                        latency minimises the time of one token; throughput, that of the slowest
                        stage.
                      type: string
                      default: latency
                      enum: [latency, throughput]
                    expertOffload:
                      description: Keeps the experts that the GPUs have no room for in their nodes' memory, and runs them on the CPU.
                      type: boolean
                    tensorParallel:
                      description: Makes each stage of this many equal whole GPUs of one node, in one pod. The default is 1.
                      type: integer
                      format: int32
                      minimum: 1
                      maximum: 64
                    minStages:
                      description: Use at least this many devices.
                      type: integer
                      format: int32
                      default: 1
                      minimum: 1
                    nodeSelector:
                      description: Plan only on nodes with these labels.
                      type: object
                      additionalProperties: {type: string}
                    tolerations: &tolerations
                      description: Taints to tolerate. NVIDIA's is always tolerated.
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        x-kubernetes-validations:
                          - rule: self.operator == 'Exists' || (has(self.key) && self.key != '')
                            message: name a key, or set operator to Exists to tolerate every taint
                          - rule: self.operator == 'Equal' || !has(self.value) || self.value == ''
                            message: Exists matches any value; remove value, or use operator Equal
                          - rule: >-
                              !has(self.tolerationSeconds)
                              || (has(self.effect) && self.effect == 'NoExecute')
                            message: set effect to NoExecute, or remove tolerationSeconds
                        properties:
                          key: {type: string, maxLength: 317}
                          operator: {type: string, default: Equal, enum: [Equal, Exists]}
                          value: {type: string, maxLength: 63}
                          effect:
                            type: string
                            enum: ["", NoSchedule, PreferNoSchedule, NoExecute]
                          tolerationSeconds: {type: integer, format: int64}
                    nodes:
                      description: Memory overrides and layer pins, by node name.
                      type: object
                      maxProperties: 1024
                      additionalProperties:
                        type: object
                        properties:
                          memory:
                            <<: *size
                            description: The memory of one GPU, which overrides the node's labels.
                          layers:
                            description: The node holds these layers, such as "0-15", and no others.
                            type: string
                            maxLength: 13
                            x-kubernetes-validations:
                              - rule: >-
                                  self.matches('^[0-9]{1,6}$')
                                  || (self.matches('^[0-9]{1,6}-[0-9]{1,6}$')
                                  && int(self.split('-')[0]) <= int(self.split('-')[1]))
                                message: write the first layer and then the last, such as 0-15
                    allowCPU:
                      description: Also plan on nodes without a GPU.
                      type: boolean
                      default: false
                    cpuOnly:
                      description: Plans on the CPUs of all nodes, and takes no GPU. It suits a small embedder or reranker.
                      type: boolean
                    gracePeriodSeconds:
                      description: How long to wait for a lost or cordoned node before replanning without it.
                      type: integer
                      format: int32
                      default: 10
                      minimum: 0
                      maximum: 86400
                api:
                  description: How the master's API is reached.
                  type: object
                  default: {}
                  properties:
                    serviceType:
                      description: How the API is exposed.
                      type: string
                      default: ClusterIP
                      enum: [ClusterIP, NodePort, LoadBalancer]
                    serviceAnnotations:
                      description: Annotations for the API's Service, such as a load balancer's.
                      type: object
                      additionalProperties: {type: string}
                    keySecretRef:
                      description: The Secret with the keys, one on each line, that clients may send as a bearer token.
                      type: object
                      required: [name]
                      properties:
                        name: {type: string, minLength: 1}
                        key: {type: string, minLength: 1, default: key}
                worker:
                  description: Settings of the workers' pods.
                  type: object
                  properties: &podSettings
                    image:
                      description: The runtime image. Defaults to the one in status.runtimeImage.
                      type: string
                      pattern: ^\S+$
                    imagePullPolicy:
                      description: When to pull the image.
                      type: string
                      enum: [Always, IfNotPresent, Never]
                    imagePullSecrets:
                      description: Secrets with a registry's credentials.
                      type: array
                      items:
                        type: object
                        required: [name]
                        properties:
                          name: {type: string, minLength: 1}
                    env:
                      description: Environment variables. They override the operator's own.
                      type: array
                      maxItems: 128
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [name]
                      items:
                        type: object
                        required: [name]
                        x-kubernetes-validations:
                          - rule: "!(has(self.value) && has(self.valueFrom))"
                            message: value and valueFrom are both set; remove one
                        properties:
                          name: {type: string, minLength: 1}
                          value: {type: string}
                          valueFrom:
                            description: As in a pod.
                            type: object
                            minProperties: 1
                            maxProperties: 1
                            properties:
                              secretKeyRef: &keyRef
                                type: object
                                required: [name, key]
                                properties:
                                  name: {type: string}
                                  key: {type: string}
                                  optional: {type: boolean}
                              configMapKeyRef: *keyRef
                              fieldRef:
                                type: object
                                required: [fieldPath]
                                properties:
                                  apiVersion: {type: string}
                                  fieldPath: {type: string}
                    resources:
                      description: Requests and limits. The operator adds each worker's GPU.
                      type: object
                      properties:
                        requests: &quantities
                          type: object
                          maxProperties: 32
                          x-kubernetes-validations:
                            - rule: self.all(key, !key.startsWith('nvidia.com/'))
                              message: >-
                                the plan hands out the GPUs; remove nvidia.com/gpu and its like, and raise
                                placement.minStages to use more of them
                          additionalProperties:
                            x-kubernetes-int-or-string: true
                            anyOf: [{type: integer}, {type: string}]
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                        limits: *quantities
                    args:
                      description: More flags for `cake worker` or `cake master`, such as --eager for the master.
                      type: array
                      maxItems: 64
                      items:
                        type: string
                        maxLength: 4096
                        x-kubernetes-validations:
                          - rule: >-
                              !self.matches('^--(model|revision|dtype|quantization|context|concurrency|topology|kv-cache-(dtype|tokens)|expert-offload)(=|$)')
                              && !self.matches('^--(name|address|api|host|port|probe-address|api-key|api-key-file|cluster-key|ui-auth)(=|$)')
                              && !self.matches('^--(draft|draft-revision|tensor-parallel|adapter)(=|$)')
                            message: >-
                              args has a flag that the operator sets or that holds a secret; use its
                              field of the spec, or env with a secretKeyRef
                    securityContext:
                      description: As in a pod. If it is given, even as {}, the operator sets no user or group id.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    serviceAccountName:
                      description: The pods' ServiceAccount. Its Kubernetes API token is not mounted.
                      type: string
                      minLength: 1
                    runtimeClassName:
                      description: For a worker on a GPU, defaults to nvidia if that RuntimeClass exists.
                      type: string
                    priorityClassName:
                      description: The pods' PriorityClass.
                      type: string
                    annotations:
                      description: Annotations for the pods.
                      type: object
                      additionalProperties: {type: string}
                    labels:
                      description: Labels for the pods.
                      type: object
                      maxProperties: 64
                      additionalProperties: {type: string, maxLength: 63}
                      x-kubernetes-validations:
                        - rule: >-
                            self.all(key, !key.startsWith('cakecluster.io/')
                            && key != 'app.kubernetes.io/component')
                          message: >-
                            the operator sets app.kubernetes.io/component and the labels of
                            cakecluster.io; use other keys
                master:
                  description: Settings of the master's pod, and of the one that inspects the model.
                  type: object
                  properties:
                    <<: *podSettings
                    nodeSelector:
                      description: Run the master only on nodes with these labels.
                      type: object
                      additionalProperties: {type: string}
                    tolerations: *tolerations
                    affinity:
                      description: As in a pod. Each kind of affinity given here replaces the operator's preference of that kind.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                rollout:
                  description: How edits and node drains are carried out.
                  type: object
                  properties:
                    surge:
                      description: Whether a single replica borrows free GPUs for a second pipeline while its pods are replaced.
                      type: boolean
                      default: true
                    drainTimeoutSeconds:
                      description: The longest that a node drain is held for a spare, and that a pipeline may finish its requests before it is replaced.
                      type: integer
                      format: int32
                      default: 600
                      minimum: 0
                      maximum: 86400
                scaleUp:
                  description: While the plan does not fit, keeps pending pods that make a node autoscaler add GPU nodes.
                  type: object
                  required: [gpuMemory]
                  properties:
                    gpuMemory:
                      <<: *size
                      description: The memory of one GPU of the nodes that the autoscaler adds.
                    maxGPUs:
                      description: The most GPUs that these pods ask for at once.
                      type: integer
                      format: int32
                      default: 8
                      minimum: 1
                      maximum: 256
                telemetry:
                  description: Where the pods send traces, metrics and logs. Their env overrides it.
                  type: object
                  properties:
                    otlpEndpoint:
                      description: A collector's URL. Port 4317 means gRPC, and any other HTTP.
                      type: string
                      maxLength: 2048
                      x-kubernetes-validations:
                        - rule: self.matches(r'^(https?://[][\w.:-]+(/[^\s?#]*)?)?$')
                          message: write otlpEndpoint like http://collector:4317, with no password or query
                        - rule: "!self.matches('/v1/(traces|metrics|logs)/?$')"
                          message: each signal's path is added to otlpEndpoint; remove /v1/ and what follows
                    spanGroups:
                      description: Which spans to record. Only the group text exports prompts and replies.
                      type: array
                      maxItems: 16
                      items:
                        type: string
                        enum: [request, stages, steps, reconcile, text, all, default, none]
                    runId:
                      description: An attribute of all telemetry. Defaults to this resource's uid without dashes.
                      type: string
                      maxLength: 256
                      pattern: ^[^\x00-\x1f]*$
                    userId:
                      description: An attribute of all telemetry.
                      type: string
                      maxLength: 256
                      pattern: ^[^\x00-\x1f]*$
            status:
              description: The state that the operator last observed.
              type: object
              # Without a generation here, Helm and Flux would take a new cluster for a finished one.
              default: {observedGeneration: -1}
              properties:
                observedGeneration:
                  description: The generation of the spec that this status describes.
                  type: integer
                  format: int64
                phase:
                  description: Inspecting, Pending, Starting, Loading, Ready, Asleep, Stopped or Failed.
                  type: string
                endpoint:
                  description: The API's address inside the Kubernetes cluster.
                  type: string
                revision:
                  description: The Hub commit that model.revision was resolved to.
                  type: string
                inspection:
                  description: What the inspection Job found. It runs again if the source or the image changes.
                  type: object
                  properties:
                    source: {type: string, description: "A digest of model.id, revision and volume."}
                    shape: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    image: {type: string, description: The runtime image that made the report.}
                    draftSource: {type: string, description: A digest of spec.draft.}
                    draft: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    adapters: &adapters
                      description: The adapters that have passed the inspection.
                      type: array
                      items:
                        type: object
                        required: [name]
                        properties:
                          name: {type: string}
                          id: {type: string}
                          revision: {type: string}
                          subPath: {type: string}
                          commit: {type: string, description: The Hub commit that revision was resolved to.}
                          rank: {type: integer, format: int32}
                    adapterWeights: &adapterWeights
                      description: The most numbers that the adapters together add to one layer.
                      type: integer
                      format: int64
                    adaptersTextOnly: {type: boolean, description: Whether they were checked for masters that take no images.}
                adapters:
                  <<: *adapters
                  description: The adapters of the plan. They stay while an edit of spec.adapters is checked or refused.
                adapterWeights: *adapterWeights
                task:
                  description: embed or rerank. Absent for a model that generates text.
                  type: string
                images:
                  description: Whether every master that serves takes images.
                  type: boolean
                context:
                  description: The longest request in tokens.
                  type: integer
                  format: int32
                contextDigest:
                  description: The settings that context was chosen for. It is kept for as long as they stay.
                  type: string
                servedContext:
                  description: The longest context with which the cluster has been ready under those settings.
                  type: integer
                  format: int32
                featureLevel:
                  description: What the masters' image can do. Absent for release 0.1.0.
                  type: integer
                  format: int32
                draining:
                  description: Pipelines that a rollout keeps out of the Service.
                  type: array
                  items:
                    type: object
                    required: [pipeline, since]
                    properties:
                      pipeline: {type: integer, format: int32}
                      since: {type: string, format: date-time}
                placementDigest:
                  description: A digest of the placement that the stages were planned for. If it differs, the operator replans from scratch.
                  type: string
                runtimeImage:
                  description: The image of the pods for which the spec names none.
                  type: object
                  required: [name, pullPolicy]
                  properties:
                    name: {type: string}
                    pullPolicy: {type: string}
                    served: {type: boolean, description: Whether the cluster has been Ready with this image.}
                clusterKeySecret:
                  description: The Secret with the key of the links between the cluster's pods.
                  type: string
                lost:
                  description: Stages and other pods whose node is lost or being drained.
                  type: array
                  items:
                    type: object
                    required: [name, node, reason, since]
                    properties:
                      name: {type: string}
                      node: {type: string}
                      reason: {type: string}
                      since: {type: string, format: date-time, description: When the grace period began.}
                corrections:
                  description: Nodes that have less memory than their labels say.
                  type: array
                  items:
                    type: object
                    required: [node]
                    properties:
                      node: {type: string}
                      usableBytes: {type: integer, format: int64, description: The free memory that a worker found.}
                      cardBytes: {type: integer, format: int64, description: The memory of the node's smallest GPU.}
                replicas: {type: integer, format: int32, description: Pipelines that are planned.}
                readyReplicas: {type: integer, format: int32, description: Pipelines that serve.}
                selector: {type: string, description: Selects each pipeline's master.}
                readyStages:
                  description: Stages that serve, out of those planned, such as 2/3.
                  type: string
                stages: &stages
                  description: The stages of each pipeline, in layer order.
                  type: array
                  items:
                    type: object
                    properties:
                      name: {type: string, description: The worker's StatefulSet.}
                      node: {type: string}
                      pipeline: {type: integer, format: int32}
                      product: {type: string}
                      resource: {type: string, description: The GPU resource that the pod requests or the card that it claims. Absent on a CPU.}
                      layers: {type: string, description: "The range of layers, with both ends included."}
                      memoryBytes: {type: integer, format: int64, description: The device's total memory.}
                      usedBytes:
                        description: Weights, KV cache and activations, as planned.
                        type: integer
                        format: int64
                      ready: {type: boolean, description: Whether the stage's layers are loaded.}
                      shared: {type: boolean, description: Whether the KV cache leaves the rest of the GPU's memory to others.}
                      hostBytes: {type: integer, format: int64, description: The experts that stay in the node's memory.}
                      tensorParallel: {type: integer, format: int32, description: "The stage's GPUs, or its processes on a CPU, if several. The sizes are those of one."}
                      draftBytes: {type: integer, format: int64, description: "The draft model's part of usedBytes, on the stage that has it."}
                      visionBytes: {type: integer, format: int64, description: "The vision tower's part of usedBytes, on a first stage that has room for it."}
                links:
                  description: The measured delay from a master to each node that has had a stage, up to 100. New plans count it.
                  type: array
                  items:
                    type: object
                    required: [node, delayMilliseconds]
                    properties:
                      node: {type: string}
                      delayMilliseconds: {type: integer, format: int32}
                bottlenecks:
                  description: The stage or link that limits each pipeline's throughput, if one stands out.
                  type: array
                  items:
                    type: object
                    required: [pipeline, stage, node, part, message]
                    properties:
                      pipeline: {type: integer, format: int32}
                      stage: {type: string, description: "For a link, the stage that sends on it."}
                      node: {type: string}
                      part: {type: string, enum: [stage, link]}
                      message: {type: string}
                stoppedStages:
                  <<: *stages
                  description: While replicas is 0 or the cluster sleeps, the plan to return to.
                sleep:
                  description: Present while the cluster sleeps.
                  type: object
                  required: [since]
                  properties:
                    since: {type: string, format: date-time}
                    gaveWayTo: {type: string, description: The cluster that needed its GPUs.}
                waitingFor:
                  description: While requests wait for the cluster, the holders of the GPUs that it needs.
                  type: array
                  items: {type: string}
                keyed:
                  description: Whether the masters last reported an API key that the spec does not show.
                  type: boolean
                skipped:
                  description: Nodes that the planner could not use, up to 100.
                  type: array
                  items:
                    type: object
                    properties:
                      node: {type: string}
                      reason: {type: string}
                notes:
                  description: Information and warnings that do not block serving.
                  type: array
                  items: {type: string}
                conditions:
                  description: Planned and Ready, and Stalled while the phase is Failed.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
