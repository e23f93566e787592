apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cakegateways.cakecluster.io
spec:
  group: cakecluster.io
  scope: Namespaced
  names:
    kind: CakeGateway
    listKind: CakeGatewayList
    plural: cakegateways
    singular: cakegateway
    shortNames: [cakegw]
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
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Pods, type: integer, jsonPath: .status.readyReplicas}
        - {name: Models, type: string, jsonPath: .status.readyModels}
        - {name: Asleep, type: integer, jsonPath: .status.sleepingModels}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Endpoint, type: string, jsonPath: .status.endpoint, priority: 1}
        - name: Message
          type: string
          jsonPath: '.status.conditions[?(@.type=="Ready")].message'
          priority: 1
      schema:
        openAPIV3Schema:
          description: One API for several CakeClusters, which holds requests while a model wakes or restarts.
          type: object
          x-kubernetes-validations:
            - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
              message: >-
                the Service takes the gateway's name, so use at most 63 lower-case letters,
                digits and dashes, beginning with a letter
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              description: Which clusters to serve, and how.
              type: object
              default: {}
              properties:
                selector:
                  description: A label selector for the namespace's CakeClusters. An empty one selects all.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: (has(self.values) && size(self.values) > 0) == (self.operator in ['In', 'NotIn'])
                            message: give values with In and NotIn, and none with Exists and DoesNotExist
                        properties:
                          key: {type: string, minLength: 1}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values:
                            type: array
                            items: {type: string}
                replicas:
                  description: The number of gateway pods. At 0, the gateway lets no cluster sleep.
                  type: integer
                  format: int32
                  default: 2
                  minimum: 0
                api:
                  description: How the gateway is reached.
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
                      description: The Secret with the keys, one on each line, that open every model of the gateway.
                      type: object
                      required: [name]
                      properties:
                        name: {type: string, minLength: 1}
                        key: {type: string, minLength: 1, default: key}
                drainTimeoutSeconds:
                  description: The longest that a pod may finish its requests when it is replaced or evicted.
                  type: integer
                  format: int32
                  default: 600
                  minimum: 0
                  maximum: 86400
                pod:
                  description: Settings of the gateway's pods.
                  type: object
                  properties:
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
                      description: Requests and limits.
                      type: object
                      properties:
                        requests: &quantities
                          type: object
                          maxProperties: 32
                          x-kubernetes-validations:
                            - rule: self.all(key, !key.startsWith('nvidia.com/'))
                              message: a gateway uses no GPU; remove nvidia.com/gpu and its like
                          additionalProperties:
                            x-kubernetes-int-or-string: true
                            anyOf: [{type: integer}, {type: string}]
                            pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                        limits: *quantities
                    args:
                      description: More flags for `cake gateway`, such as --wait-seconds=900.
                      type: array
                      maxItems: 64
                      items:
                        type: string
                        maxLength: 4096
                        x-kubernetes-validations:
                          - rule: >-
                              !self.matches('^--(model|revision|dtype|quantization|context|concurrency|topology|kv-cache-(dtype|tokens)|expert-offload)(=|$)')
                              && !self.matches('^--(name|address|api|host|port|probe-address|api-key|api-key-file|cluster-key|ui-auth)(=|$)')
                              && !self.matches('^--(draft|draft-revision|tensor-parallel)(=|$)')
                              && !self.matches('^--(routes|backend|backend-key|drain-seconds|peer|peer-key)(=|$)')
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
                      description: The pods' RuntimeClass.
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
                    nodeSelector:
                      description: Run only on nodes with these labels.
                      type: object
                      additionalProperties: {type: string}
                    tolerations:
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
                    affinity:
                      description: As in a pod.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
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
              # Without a generation here, Helm and Flux would take a new gateway for a finished one.
              default: {observedGeneration: -1}
              properties:
                observedGeneration:
                  description: The generation of the spec that this status describes.
                  type: integer
                  format: int64
                phase:
                  description: Pending, Starting, Ready, Stopped or Failed.
                  type: string
                endpoint:
                  description: The API's address inside the Kubernetes cluster.
                  type: string
                replicas: {type: integer, format: int32, description: Pods that are not terminating.}
                readyReplicas: {type: integer, format: int32, description: Those of them that are ready.}
                selector: {type: string, description: Selects the gateway's pods.}
                models:
                  description: The selected CakeClusters.
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string}
                      phase: {type: string, description: The cluster's phase.}
                      waitingFor:
                        description: The holders of the GPUs that the cluster needs for its waiting requests.
                        type: array
                        items: {type: string}
                readyModels:
                  description: Clusters that serve, out of those selected, such as 2/3.
                  type: string
                sleepingModels: {type: integer, format: int32, description: Clusters that are asleep.}
                runtimeImage:
                  description: The image of the pods, if the spec names none.
                  type: object
                  required: [name, pullPolicy]
                  properties:
                    name: {type: string}
                    pullPolicy: {type: string}
                    served: {type: boolean, description: Whether the gateway has been Ready with this image.}
                peerKeySecret:
                  description: The Secret with the key by which the gateway's pods know each other.
                  type: string
                notes:
                  description: Information and warnings that do not block serving.
                  type: array
                  items: {type: string}
                conditions:
                  description: Ready, and Stalled while the phase is Failed.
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
