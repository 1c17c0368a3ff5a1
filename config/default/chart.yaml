# Made from deploy/helm/sdewan-sync by `cargo xtask generate`. Change it in an overlay.
---
# Source: sdewan-sync/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sdewan-sync
  namespace: "sdewan-system"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
---
# Source: sdewan-sync/templates/crd.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: sdewanapplications.batch.sdewan.akraino.org
spec:
  group: batch.sdewan.akraino.org
  names:
    kind: SdewanApplication
    plural: sdewanapplications
    shortNames:
    - sdapp
    singular: sdewanapplication
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.cnf
      name: CNF
      type: string
    - description: Steered of selected, without finished pods
      jsonPath: .status.livePods
      name: Pods
      type: string
    - description: Whether its traffic has routes
      jsonPath: .status.conditions[?(@.type=="Routed")].status
      name: Routed
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - description: With attach, whether its pods' links work
      jsonPath: .status.conditions[?(@.type=="Attached")].status
      name: Attached
      type: string
    - jsonPath: .status.traffic
      name: Traffic
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A set of pods whose traffic an SD-WAN CNF steers into the WAN.
        properties:
          spec:
            description: Which pods belong to the application, and which CNF steers
              them.
            properties:
              appNamespace:
                description: The namespace of the pods. Left out, it is every namespace
                  that this resource may select from.
                maxLength: 63
                nullable: true
                pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$
                type: string
              attach:
                description: Have the agent link each pod to the CNF, so that its
                  traffic to the destinations goes by the WAN or nowhere. Needs the
                  chart value agent.enabled. Left out, the pod's route to the CNF
                  is yours to make.
                nullable: true
                type: boolean
              cnfPort:
                description: Accepted and kept for existing manifests. It has no effect.
                nullable: true
                type: string
              cnfPurpose:
                description: The sdewanPurpose of the CNF. It wins over this resource's
                  sdewanPurpose label. Upstream's manager leaves a resource alone
                  that has this field and no such label.
                maxLength: 63
                nullable: true
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                type: string
              destinations:
                description: IPv4 ranges or addresses, such as 10.20.0.0/16. Only
                  traffic to these is steered. Left out, all traffic is. One to 64;
                  without attach, each costs a rule for every pod.
                items:
                  maxLength: 253
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 range or address, such as 10.20.0.0/16;
                      IPv6 and host names are not steered
                    rule: self.matches('^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(/(3[0-2]|[12]?[0-9]))?$')
                maxItems: 64
                minItems: 1
                nullable: true
                type: array
              excludedDestinations:
                description: Ranges inside the destinations that this application
                  does not steer. Another application still may. At most 64.
                items:
                  maxLength: 253
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 range or address, such as 10.20.0.0/16;
                      IPv6 and host names are not steered
                    rule: self.matches('^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(/(3[0-2]|[12]?[0-9]))?$')
                maxItems: 64
                nullable: true
                type: array
              namespaceSelector:
                description: The namespaces of the pods, by label, in place of appNamespace.
                nullable: true
                properties:
                  matchExpressions:
                    description: Requirements that must all hold. At most 64.
                    items:
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 317
                          pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                          type: string
                        operator:
                          description: In, NotIn, Exists or DoesNotExist. NotIn also
                            matches where the label is absent.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: One to 1024 values for In and NotIn; none for
                            Exists and DoesNotExist.
                          items:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                            type: string
                          maxItems: 1024
                          nullable: true
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need at least one value
                        rule: '!(self.operator in [''In'', ''NotIn'']) || (has(self.values)
                          && size(self.values) > 0)'
                      - message: Exists and DoesNotExist take no values
                        rule: '!(self.operator in [''Exists'', ''DoesNotExist''])
                          || !has(self.values) || size(self.values) == 0'
                    maxItems: 64
                    nullable: true
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      type: string
                    description: Labels that must all be present with these values.
                      At most 64.
                    maxProperties: 64
                    nullable: true
                    type: object
                    x-kubernetes-validations:
                    - message: each key must be a valid label key, such as app or
                        example.com/tier
                      rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                type: object
                x-kubernetes-map-type: atomic
              network:
                description: A Multus or Nodus network, as `name` or `namespace/name`.
                  The pods' addresses on it are steered in place of their primary
                  ones. Needs the controller's --secondary-cidrs.
                maxLength: 317
                nullable: true
                pattern: ^(([a-z0-9]([-a-z0-9]*[a-z0-9])?/)?[A-Za-z0-9][-A-Za-z0-9_.]*)?$
                type: string
              nodeSelector:
                description: The nodes whose pods are selected, by label. Left out,
                  it is every node.
                nullable: true
                properties:
                  matchExpressions:
                    description: Requirements that must all hold. At most 64.
                    items:
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 317
                          pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                          type: string
                        operator:
                          description: In, NotIn, Exists or DoesNotExist. NotIn also
                            matches where the label is absent.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: One to 1024 values for In and NotIn; none for
                            Exists and DoesNotExist.
                          items:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                            type: string
                          maxItems: 1024
                          nullable: true
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need at least one value
                        rule: '!(self.operator in [''In'', ''NotIn'']) || (has(self.values)
                          && size(self.values) > 0)'
                      - message: Exists and DoesNotExist take no values
                        rule: '!(self.operator in [''Exists'', ''DoesNotExist''])
                          || !has(self.values) || size(self.values) == 0'
                    maxItems: 64
                    nullable: true
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      type: string
                    description: Labels that must all be present with these values.
                      At most 64.
                    maxProperties: 64
                    nullable: true
                    type: object
                    x-kubernetes-validations:
                    - message: each key must be a valid label key, such as app or
                        example.com/tier
                      rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                type: object
                x-kubernetes-map-type: atomic
              podSelector:
                description: The application's pods, by label. `{}` selects every
                  pod. Left out, it selects none and status says so.
                nullable: true
                properties:
                  matchExpressions:
                    description: Requirements that must all hold. At most 64.
                    items:
                      properties:
                        key:
                          description: The label's key.
                          maxLength: 317
                          pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                          type: string
                        operator:
                          description: In, NotIn, Exists or DoesNotExist. NotIn also
                            matches where the label is absent.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: One to 1024 values for In and NotIn; none for
                            Exists and DoesNotExist.
                          items:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                            type: string
                          maxItems: 1024
                          nullable: true
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need at least one value
                        rule: '!(self.operator in [''In'', ''NotIn'']) || (has(self.values)
                          && size(self.values) > 0)'
                      - message: Exists and DoesNotExist take no values
                        rule: '!(self.operator in [''Exists'', ''DoesNotExist''])
                          || !has(self.values) || size(self.values) == 0'
                    maxItems: 64
                    nullable: true
                    type: array
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      type: string
                    description: Labels that must all be present with these values.
                      At most 64.
                    maxProperties: 64
                    nullable: true
                    type: object
                    x-kubernetes-validations:
                    - message: each key must be a valid label key, such as app or
                        example.com/tier
                      rule: self.all(key, key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                type: object
                x-kubernetes-map-type: atomic
              ports:
                description: With attach, only traffic to these ports enters the link.
                  Left out, every protocol and port does. At most 16.
                items:
                  properties:
                    endPort:
                      description: The last of a range that starts at port.
                      format: int64
                      maximum: 65535
                      minimum: 1
                      nullable: true
                      type: integer
                    port:
                      description: The destination port's number. Left out, it is
                        every port of the protocol.
                      format: int64
                      maximum: 65535
                      minimum: 1
                      nullable: true
                      type: integer
                    protocol:
                      description: TCP, which is the default, UDP or SCTP.
                      enum:
                      - TCP
                      - UDP
                      - SCTP
                      nullable: true
                      type: string
                  type: object
                  x-kubernetes-validations:
                  - message: endPort needs a port, and must not be below it
                    rule: '!has(self.endPort) || (has(self.port) && self.endPort >=
                      self.port)'
                maxItems: 16
                nullable: true
                type: array
              routingTable:
                description: The CNF's routing table for this traffic, 40 if left
                  out. It must be one of the controller's --routing-tables.
                format: int64
                maximum: 4294967295
                minimum: 1
                nullable: true
                type: integer
              servicePort:
                description: Accepted and kept for existing manifests. It has no effect.
                nullable: true
                type: string
            type: object
            x-kubernetes-validations:
            - message: set appNamespace or namespaceSelector, not both
              rule: '!has(self.namespaceSelector) || !has(self.appNamespace) || size(self.appNamespace)
                == 0'
            - message: 'set attach or network, not both: a link starts from the pod''s
                primary address'
              rule: '!has(self.attach) || !self.attach || !has(self.network) || size(self.network)
                == 0'
            - message: 'ports needs attach: true, since the CNF''s rules cannot match
                a port'
              rule: '!has(self.ports) || size(self.ports) == 0 || (has(self.attach)
                && self.attach)'
          status:
            default:
              observedGeneration: -1
              state: Unknown status
            description: Where the application stands on its CNF.
            nullable: true
            properties:
              appliedGeneration:
                description: The last generation that was `In Sync`.
                format: int64
                nullable: true
                type: integer
              appliedTime:
                description: When the state last became `In Sync`.
                format: date-time
                nullable: true
                type: string
              cnf:
                description: The name of the CNF's Deployment.
                nullable: true
                type: string
              cnfNamespace:
                description: The namespace of the CNF's Deployment.
                nullable: true
                type: string
              conditions:
                description: 'First `Ready`, which is `True` exactly when the state
                  is `In Sync`. Then `Routed`: whether every ready replica has routes
                  for the application''s traffic. With spec.attach, then `Attached`:
                  whether probes come back through every member''s link.'
                items:
                  properties:
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, and what to do about it.
                      type: string
                    observedGeneration:
                      description: The generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause in one word. The troubleshooting page
                        has an entry for each.
                      type: string
                    status:
                      description: '`True`, `False` or `Unknown`.'
                      type: string
                    type:
                      description: The condition's name, such as `Ready`.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - observedGeneration
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              excluded:
                description: Selected pods that cannot be steered, and why. At most
                  100 are listed.
                items:
                  properties:
                    message:
                      description: The cause in full.
                      type: string
                    name:
                      description: The pod's name.
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    reason:
                      description: The cause in one word.
                      type: string
                  required:
                  - message
                  - name
                  - namespace
                  - reason
                  type: object
                type: array
              livePods:
                description: The same, without the pods that have finished.
                nullable: true
                type: string
              memberPods:
                description: How many of the selected pods have an address to steer.
                format: int64
                nullable: true
                type: integer
              members:
                description: The members, those not steered or not attached first.
                  At most 100 are listed; memberPods counts them all.
                items:
                  properties:
                    addresses:
                      description: The addresses that get a rule.
                      items:
                        type: string
                      type: array
                    link:
                      description: The pod's link to the CNF, if the application has
                        spec.attach.
                      nullable: true
                      properties:
                        attached:
                          description: Whether full-sized probes come back through
                            it.
                          type: boolean
                        message:
                          description: Why it is not attached, and what to do.
                          nullable: true
                          type: string
                        reason:
                          description: Why it is not attached, in one word.
                          nullable: true
                          type: string
                        replica:
                          description: The name of the replica that it leads to.
                          nullable: true
                          type: string
                      required:
                      - attached
                      type: object
                    missingOn:
                      description: The replicas that are not known to hold the pod's
                        rules.
                      items:
                        type: string
                      type: array
                    name:
                      description: The pod's name.
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    steered:
                      description: Whether there is a ready replica and every ready
                        one is known to hold the pod's rules.
                      type: boolean
                  required:
                  - addresses
                  - name
                  - namespace
                  - steered
                  type: object
                type: array
              message:
                description: The cause of any state but `In Sync`, and what to do
                  about it. With `In Sync`, advice.
                nullable: true
                type: string
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              pods:
                description: steeredPods/selectedPods, for display.
                nullable: true
                type: string
              policy:
                description: What the controller's flags allow this application.
                nullable: true
                properties:
                  confined:
                    description: Whether the application may select pods in its own
                      namespace only.
                    type: boolean
                  flags:
                    description: The controller's flags that decide which pods are
                      steered. `diff` and `apply` read them.
                    nullable: true
                    properties:
                      cnfNamespaces:
                        description: --cnf-namespaces.
                        items:
                          type: string
                        type: array
                      crossNamespace:
                        description: '--cross-namespace: `any`, `cnf-namespace` or
                          `none`.'
                        type: string
                      routingTables:
                        description: --routing-tables.
                        items:
                          format: int64
                          type: integer
                        type: array
                      secondaryCidrs:
                        description: --secondary-cidrs.
                        items:
                          type: string
                        type: array
                      unlinked:
                        description: 'The ranges that never enter a link: --cluster-cidrs,
                          the API server''s addresses, and link-local and multicast
                          ones.'
                        items:
                          type: string
                        type: array
                    required:
                    - cnfNamespaces
                    - crossNamespace
                    - routingTables
                    - secondaryCidrs
                    type: object
                  secondaryCidrs:
                    description: The ranges in which addresses on spec.network count.
                    items:
                      type: string
                    type: array
                required:
                - confined
                type: object
              purpose:
                description: The sdewanPurpose that this status describes. A change
                  of label does not raise the generation.
                nullable: true
                type: string
              replicas:
                description: Each replica of the CNF.
                items:
                  properties:
                    address:
                      description: The address at which the controller reaches it.
                      type: string
                    cnfGeneration:
                      description: 'The kind of API that it has: `uci`, `file` or
                        `lists-only`.'
                      nullable: true
                      type: string
                    message:
                      description: Why it is failing, and what to do.
                      nullable: true
                      type: string
                    name:
                      description: The name of the CNF's pod.
                      type: string
                    notes:
                      description: Advice that does not change the state.
                      items:
                        properties:
                          message:
                            description: What was seen, and what to do.
                            type: string
                          reason:
                            description: The subject in one word.
                            type: string
                          rules:
                            description: For `Overridden`, each rule that takes all
                              of some member's traffic. For `RuleAhead`, each that
                              matches by addresses alone, in the kernel's order. At
                              most 100 are listed.
                            items:
                              properties:
                                destination:
                                  description: The range that it is limited to, if
                                    any.
                                  nullable: true
                                  type: string
                                name:
                                  description: The record's name on the CNF. Empty,
                                    for a rule that has no record.
                                  type: string
                                source:
                                  description: The range whose traffic it is for.
                                  type: string
                                table:
                                  description: The routing table that it sends the
                                    traffic to.
                                  type: string
                              required:
                              - name
                              - source
                              - table
                              type: object
                            type: array
                        required:
                        - message
                        - reason
                        type: object
                      type: array
                    otherRecords:
                      description: 'Rules that someone else has recorded on it. At
                        most 50 are listed: those for its members, and on the CNF''s
                        first three applications the rest that they may see.'
                      items:
                        properties:
                          destination:
                            description: The range that it is limited to, if any.
                            nullable: true
                            type: string
                          name:
                            description: The record's name on the CNF. Empty, for
                              a rule that has no record.
                            type: string
                          source:
                            description: The range whose traffic it is for.
                            type: string
                          table:
                            description: The routing table that it sends the traffic
                              to.
                            type: string
                        required:
                        - name
                        - source
                        - table
                        type: object
                      type: array
                    ready:
                      description: Whether the pod is ready. Only ready replicas decide
                        the application's state.
                      type: boolean
                    reason:
                      description: Why it is failing, in one word.
                      nullable: true
                      type: string
                    routes:
                      description: Its routes in the application's table, if they
                        are known and at most 200.
                      nullable: true
                      properties:
                        nextHops:
                          default: []
                          description: Its routes, by where they lead. The narrowest
                            destination that fits a packet decides.
                          items:
                            properties:
                              destinations:
                                description: The ranges that go this way.
                                items:
                                  type: string
                                type: array
                              device:
                                description: The device that packets leave by. `lo`
                                  is a dead end, where they are dropped.
                                type: string
                              gateway:
                                description: The next router, if there is one.
                                nullable: true
                                type: string
                            required:
                            - destinations
                            - device
                            type: object
                          type: array
                        table:
                          description: The routing table's number.
                          format: int64
                          type: integer
                      required:
                      - table
                      type: object
                    state:
                      description: '`InSync`, `Syncing` or `Failing`.'
                      type: string
                  required:
                  - address
                  - name
                  - ready
                  - state
                  type: object
                type: array
              selectedPods:
                description: 'How many pods the selectors match: the members and the
                  excluded ones.'
                format: int64
                nullable: true
                type: integer
              state:
                description: '`In Sync`, `Trying to apply`, `Being delete`, or `Unknown
                  status` until the controller has seen the resource.'
                type: string
              steeredPods:
                description: How many members are known to have their rules on every
                  ready replica.
                format: int64
                nullable: true
                type: integer
              traffic:
                description: Which traffic is steered by which table, for display.
                nullable: true
                type: string
            required:
            - state
            type: object
        required:
        - spec
        title: SdewanApplication
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: sdewan-sync/templates/crd.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: sdewanroutes.batch.sdewan.akraino.org
spec:
  group: batch.sdewan.akraino.org
  names:
    kind: SdewanRoute
    plural: sdewanroutes
    shortNames:
    - sdroute
    singular: sdewanroute
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.cnf
      name: CNF
      type: string
    - jsonPath: .spec.device
      name: Device
      type: string
    - jsonPath: .spec.gateway
      name: Gateway
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.destinations
      name: Destinations
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A way into the WAN, which is kept in routing table 40 of every
          replica of an SD-WAN CNF.
        properties:
          spec:
            description: Which destinations a CNF sends out by which of its devices.
            properties:
              cnfPurpose:
                description: The sdewanPurpose of the CNF, which must be in this resource's
                  namespace.
                maxLength: 63
                minLength: 1
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                type: string
              destinations:
                description: One to 64 IPv4 ranges or addresses, such as 10.20.0.0/16.
                  0.0.0.0/0 is the default route.
                items:
                  maxLength: 253
                  type: string
                  x-kubernetes-validations:
                  - message: must be an IPv4 range or address, such as 10.20.0.0/16;
                      IPv6 and host names are not steered
                    rule: self.matches('^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(/(3[0-2]|[12]?[0-9]))?$')
                maxItems: 64
                minItems: 1
                type: array
              device:
                description: The name of the CNF's network device that the traffic
                  leaves by, such as net1.
                maxLength: 15
                pattern: ^[A-Za-z0-9_][-A-Za-z0-9_.]{0,14}$
                type: string
              gateway:
                description: The next router's IPv4 address, which must be on the
                  device's link. Left out, the destinations are on the link themselves,
                  as for a tunnel.
                maxLength: 253
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be one IPv4 address, such as 198.51.100.1
                  rule: self == '' || self.matches('^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])$')
              whenDown:
                description: What becomes of steered traffic while the device is down.
                  With Drop, the default, it fails at once. With FallThrough it takes
                  a wider route, or else leaves the CNF unsteered. A single address
                  always falls through.
                enum:
                - Drop
                - FallThrough
                nullable: true
                type: string
            required:
            - cnfPurpose
            - destinations
            - device
            type: object
          status:
            default:
              observedGeneration: -1
              state: Unknown status
            description: Where the route stands on its CNF.
            nullable: true
            properties:
              appliedGeneration:
                description: The last generation that was `In Sync`.
                format: int64
                nullable: true
                type: integer
              cnf:
                description: The name of the CNF's Deployment.
                nullable: true
                type: string
              conditions:
                default: []
                description: '`Ready`, which is `True` exactly when the state is `In
                  Sync`.'
                items:
                  properties:
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause, and what to do about it.
                      type: string
                    observedGeneration:
                      description: The generation that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: The cause in one word. The troubleshooting page
                        has an entry for each.
                      type: string
                    status:
                      description: '`True`, `False` or `Unknown`.'
                      type: string
                    type:
                      description: The condition's name, such as `Ready`.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - observedGeneration
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              message:
                description: The cause of any state but `In Sync`, and what to do
                  about it. With `In Sync`, advice.
                nullable: true
                type: string
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              replicas:
                default: []
                description: Each replica of the CNF.
                items:
                  properties:
                    address:
                      description: The address at which the controller reaches it.
                      type: string
                    message:
                      description: Why it is failing, and what to do.
                      nullable: true
                      type: string
                    name:
                      description: The name of the CNF's pod.
                      type: string
                    ready:
                      description: Whether the pod is ready. Only ready replicas decide
                        the route's state.
                      type: boolean
                    reason:
                      description: Why it is failing, in one word.
                      nullable: true
                      type: string
                    state:
                      description: '`InSync`, `Syncing` or `Failing`.'
                      type: string
                  required:
                  - address
                  - name
                  - ready
                  - state
                  type: object
                type: array
              state:
                description: '`In Sync`, `Trying to apply`, `Being delete`, or `Unknown
                  status` until the controller has seen the resource.'
                type: string
            required:
            - state
            type: object
        required:
        - spec
        title: SdewanRoute
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: sdewan-sync/templates/crd.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: sdewannodes.batch.sdewan.akraino.org
spec:
  group: batch.sdewan.akraino.org
  names:
    kind: SdewanNode
    plural: sdewannodes
    singular: sdewannode
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.port
      name: Port
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The work of one node's agent, named after the node. The controller
          writes it, and users do not.
        properties:
          spec:
            description: The links that end on this node. The agent lets go at once
              of a pod or replica that is not listed. It takes a missing resource
              for an empty one only after 10 s, since deleting the CRD deletes its
              resources too.
            properties:
              excluded:
                description: 'Ranges that never enter a link: the cluster''s, the
                  API server''s addresses and link-local ones.'
                items:
                  type: string
                type: array
              pods:
                description: The attached pods on this node.
                items:
                  properties:
                    address:
                      description: The pod's primary IPv4 address.
                      format: ipv4
                      type: string
                    links:
                      description: One for each CNF. The destinations of different
                        links do not overlap.
                      items:
                        properties:
                          cnf:
                            description: The CNF's sdewanPurpose.
                            type: string
                          replicas:
                            description: The addresses of the replicas that may be
                              used, best first. With none, the traffic is refused.
                            items:
                              format: ipv4
                              type: string
                            type: array
                          traffic:
                            description: 'What enters the link: whatever matches any
                              of these.'
                            items:
                              properties:
                                destinations:
                                  description: IPv4 ranges, from which the applications'
                                    exclusions have been taken. Everywhere is 0.0.0.0/0.
                                  items:
                                    type: string
                                  type: array
                                ports:
                                  description: Destination ports. With none, every
                                    protocol and port enters.
                                  items:
                                    properties:
                                      endPort:
                                        description: The last port, which may be the
                                          first. A whole protocol is 1 to 65535.
                                        format: uint16
                                        maximum: 65535
                                        minimum: 1
                                        type: integer
                                      port:
                                        description: The first port.
                                        format: uint16
                                        maximum: 65535
                                        minimum: 1
                                        type: integer
                                      protocol:
                                        description: TCP, UDP or SCTP.
                                        enum:
                                        - TCP
                                        - UDP
                                        - SCTP
                                        type: string
                                    required:
                                    - endPort
                                    - port
                                    - protocol
                                    type: object
                                  type: array
                              required:
                              - destinations
                              - ports
                              type: object
                            type: array
                        required:
                        - cnf
                        - replicas
                        - traffic
                        type: object
                      type: array
                    name:
                      description: The pod's name, for the log.
                      type: string
                    namespace:
                      description: The pod's namespace, for the log.
                      type: string
                    revision:
                      description: Any text that changes with what is asked for this
                        pod. The agent repeats it in the pod's status.
                      type: string
                    uid:
                      description: The pod's uid, by which the agent finds its network
                        namespace.
                      type: string
                  required:
                  - address
                  - links
                  - name
                  - namespace
                  - revision
                  - uid
                  type: object
                type: array
              port:
                description: The links' UDP port, at both ends.
                format: uint16
                maximum: 65535
                minimum: 1
                type: integer
              replicas:
                description: The replicas on this node that serve attached pods. One
                  that is terminating stays until its pod is gone.
                items:
                  properties:
                    address:
                      description: The pod's primary IPv4 address.
                      format: ipv4
                      type: string
                    devices:
                      description: The devices that the attached applications' tables
                        use. What comes from a link is forwarded only by these, and
                        never by lo.
                      items:
                        type: string
                      type: array
                    name:
                      description: The pod's name, for the log.
                      type: string
                    namespace:
                      description: The pod's namespace, for the log.
                      type: string
                    pods:
                      description: The addresses of all the attached pods of this
                        CNF, on any node. The replica takes packets from no other.
                      items:
                        format: ipv4
                        type: string
                      type: array
                    uid:
                      description: The uid of the replica's pod, by which the agent
                        finds its network namespace.
                      type: string
                  required:
                  - address
                  - devices
                  - name
                  - namespace
                  - pods
                  - uid
                  type: object
                type: array
            required:
            - excluded
            - pods
            - port
            - replicas
            type: object
          status:
            description: What the node's agent has done, and what its probes show.
              Only that agent writes it.
            nullable: true
            properties:
              agentUid:
                default: ""
                description: The uid of the agent's pod that wrote this. It holds
                  only while that pod is ready.
                type: string
              observedGeneration:
                default: 0
                description: The generation that the agent has read. Its work on that
                  may still be under way.
                format: int64
                type: integer
              pods:
                default: []
                description: The pods of the spec that the agent has worked on.
                items:
                  properties:
                    links:
                      description: One for each link of that entry.
                      items:
                        properties:
                          answers:
                            description: Whether full-sized probes come back from
                              that replica. False with no fault means that the first
                              are under way.
                            type: boolean
                          cnf:
                            description: The CNF's sdewanPurpose.
                            type: string
                          fault:
                            description: Why the link does not work.
                            nullable: true
                            properties:
                              detail:
                                description: What failed, in a few words.
                                type: string
                              reason:
                                description: NoReplica, ProbesLost, NoNamespace, Unsupported,
                                  Forbidden, PortInUse or Failed.
                                enum:
                                - NoReplica
                                - ProbesLost
                                - NoNamespace
                                - Unsupported
                                - Forbidden
                                - PortInUse
                                - Failed
                                type: string
                            required:
                            - detail
                            - reason
                            type: object
                          guarded:
                            description: Whether the link's traffic enters the link
                              or is dropped, so that none can leak.
                            type: boolean
                          replica:
                            description: The address of the replica in use.
                            format: ipv4
                            nullable: true
                            type: string
                        required:
                        - answers
                        - cnf
                        - guarded
                        type: object
                      type: array
                    revision:
                      description: The revision of the pod's entry that this answers.
                      type: string
                    uid:
                      description: The pod's uid.
                      type: string
                  required:
                  - links
                  - revision
                  - uid
                  type: object
                type: array
              releasing:
                default: []
                description: The uids of pods that are not in the observed generation,
                  and may still hold a part of a link.
                items:
                  type: string
                type: array
              replicas:
                default: []
                description: The replicas of the spec that the agent has worked on.
                items:
                  properties:
                    fault:
                      description: Why the replica's end of the links is not set up.
                        With none, it is.
                      nullable: true
                      properties:
                        detail:
                          description: What failed, in a few words.
                          type: string
                        reason:
                          description: NoReplica, ProbesLost, NoNamespace, Unsupported,
                            Forbidden, PortInUse or Failed.
                          enum:
                          - NoReplica
                          - ProbesLost
                          - NoNamespace
                          - Unsupported
                          - Forbidden
                          - PortInUse
                          - Failed
                          type: string
                      required:
                      - detail
                      - reason
                      type: object
                    uid:
                      description: The uid of the replica's pod.
                      type: string
                  required:
                  - uid
                  type: object
                type: array
            type: object
        required:
        - spec
        title: SdewanNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}

---
# Source: sdewan-sync/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sdewan-sync
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
rules:
  - apiGroups:
    - batch.sdewan.akraino.org
    resources:
    - sdewanapplications
    - sdewanroutes
    verbs:
    - get
    - list
    - watch
    - patch
  - apiGroups:
    - batch.sdewan.akraino.org
    resources:
    - sdewanapplications/status
    - sdewanroutes/status
    verbs:
    - patch
  - apiGroups:
    - ""
    resources:
    - pods
    - namespaces
    - nodes
    verbs:
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - pods/status
    verbs:
    - patch
  - apiGroups:
    - apps
    resources:
    - deployments
    verbs:
    - list
    - watch
  - apiGroups:
    - apiextensions.k8s.io
    resourceNames:
    - sdewanapplications.batch.sdewan.akraino.org
    - sdewanroutes.batch.sdewan.akraino.org
    resources:
    - customresourcedefinitions
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - events.k8s.io
    resources:
    - events
    verbs:
    - create
  - apiGroups:
    - coordination.k8s.io
    resourceNames:
    - sdewan-sync
    resources:
    - leases
    verbs:
    - list
  - apiGroups:
    - admissionregistration.k8s.io
    resourceNames:
    - sdewan-sync
    resources:
    - mutatingwebhookconfigurations
    verbs:
    - get
    - list
    - watch
    - patch
  - apiGroups:
    - ""
    resources:
    - limitranges
    verbs:
    - list
    - watch
  - apiGroups:
    - admissionregistration.k8s.io
    resourceNames:
    - sdewan-sync-selected
    resources:
    - mutatingwebhookconfigurations
    verbs:
    - get
    - list
    - watch
    - patch
---
# Source: sdewan-sync/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sdewan-sync
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sdewan-sync
subjects:
  - kind: ServiceAccount
    name: sdewan-sync
    namespace: "sdewan-system"
---
# Source: sdewan-sync/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sdewan-sync-secrets
  namespace: "default"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
rules:
  - apiGroups:
    - ""
    resources:
    - secrets
    verbs:
    - get
---
# Source: sdewan-sync/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sdewan-sync-lease
  namespace: "sdewan-system"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
rules:
  - apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - create
  - apiGroups:
    - coordination.k8s.io
    resourceNames:
    - sdewan-sync
    resources:
    - leases
    verbs:
    - get
    - update
---
# Source: sdewan-sync/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sdewan-sync-webhook
  namespace: "sdewan-system"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
rules:
  - apiGroups:
    - ""
    resourceNames:
    - sdewan-sync-webhook
    resources:
    - secrets
    verbs:
    - get
    - list
    - watch
    - create
    - patch
---
# Source: sdewan-sync/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sdewan-sync-secrets
  namespace: "default"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sdewan-sync-secrets
subjects:
  - kind: ServiceAccount
    name: sdewan-sync
    namespace: "sdewan-system"
---
# Source: sdewan-sync/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sdewan-sync-lease
  namespace: "sdewan-system"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sdewan-sync-lease
subjects:
  - kind: ServiceAccount
    name: sdewan-sync
    namespace: "sdewan-system"
---
# Source: sdewan-sync/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sdewan-sync-webhook
  namespace: "sdewan-system"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sdewan-sync-webhook
subjects:
  - kind: ServiceAccount
    name: sdewan-sync
    namespace: "sdewan-system"

---
# Source: sdewan-sync/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: sdewan-sync
  namespace: "sdewan-system"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
spec:
  clusterIP: None
  # A controller that cannot list the cluster is not ready, and its metrics say why.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
  ports:
    - name: metrics
      port: 8080
      targetPort: metrics

---
# Source: sdewan-sync/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: sdewan-sync-webhook
  namespace: "sdewan-system"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
spec:
  selector:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
  ports:
    - name: webhook
      port: 443
      targetPort: webhook
---
# Source: sdewan-sync/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sdewan-sync
  namespace: "sdewan-system"
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
    # The defaults, spelled out: server-side apply removes only what it set, and Recreate forbids them.
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 25%
  selector:
    matchLabels:
      app.kubernetes.io/name: sdewan-sync
      app.kubernetes.io/instance: "sdewan-sync"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: sdewan-sync
        app.kubernetes.io/name: sdewan-sync
        app.kubernetes.io/version: 0.3.0
    spec:
      serviceAccountName: sdewan-sync
      enableServiceLinks: false
      # Longer than a write to a CNF may take, so that none is cut short.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: controller
          image: "localhost/sdewan-sync:0.3.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --check-interval=30s
            - --cnf-namespaces=default
            - "--cnf-server-name={ip}.{namespace}.pod.cluster.local"
            - --cross-namespace=cnf-namespace
            - --log-format=text
            - --leader-elect
            - --leader-election-namespace=sdewan-system
            - --webhook-configuration=sdewan-sync
            - --webhook-selected-configuration=sdewan-sync-selected
            - --webhook-namespace=sdewan-system
            - --inject-pull-policy=IfNotPresent
          env:
            # A variable and not a flag, so that kustomize's `images` can find it.
            - name: SDEWAN_SYNC_INJECT_IMAGE
              value: "localhost/sdewan-sync:0.3.0"
          ports:
            - name: metrics
              containerPort: 8080
            - name: probes
              containerPort: 8081
            - name: webhook
              containerPort: 9443
          livenessProbe:
            httpGet:
              path: /healthz
              port: probes
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: probes
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 20m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]

---
# Source: sdewan-sync/templates/webhook.yaml
# For the pods that have the label, or whose namespace has, and for the CNFs' pods. The controller makes the certificate
# and writes each caBundle, so this is the same whenever it is rendered.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: sdewan-sync
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    # AKS would otherwise edit each namespaceSelector, and every server-side apply would then conflict.
    admissions.enforcer/disabled: "true"
webhooks:
  - name: namespace.wait.sdewan.akraino.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service:
        name: sdewan-sync-webhook
        namespace: "sdewan-system"
        path: /inject
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
        - {"key":"sdewan.akraino.org/wait","operator":"In","values":["true"]}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [sdewan-sync]}
        - {"key":"sdewanPurpose","operator":"DoesNotExist"}
        - {"key":"sdewan.akraino.org/wait","operator":"NotIn","values":["false"]}
  - name: pod.wait.sdewan.akraino.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service:
        name: sdewan-sync-webhook
        namespace: "sdewan-system"
        path: /inject
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
        - {"key":"sdewan.akraino.org/wait","operator":"NotIn","values":["true"]}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [sdewan-sync]}
        - {"key":"sdewanPurpose","operator":"DoesNotExist"}
        - {"key":"sdewan.akraino.org/wait","operator":"In","values":["true"]}
  - name: namespace.purpose.wait.sdewan.akraino.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service:
        name: sdewan-sync-webhook
        namespace: "sdewan-system"
        path: /inject
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
        - {"key":"sdewan.akraino.org/wait","operator":"In","values":["true"]}
        - {"key":"kubernetes.io/metadata.name","operator":"NotIn","values":["default"]}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [sdewan-sync]}
        - {"key":"sdewanPurpose","operator":"Exists"}
        - {"key":"sdewan.akraino.org/wait","operator":"NotIn","values":["false"]}
  - name: pod.purpose.wait.sdewan.akraino.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service:
        name: sdewan-sync-webhook
        namespace: "sdewan-system"
        path: /inject
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
        - {"key":"sdewan.akraino.org/wait","operator":"NotIn","values":["true"]}
        - {"key":"kubernetes.io/metadata.name","operator":"NotIn","values":["default"]}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [sdewan-sync]}
        - {"key":"sdewanPurpose","operator":"Exists"}
        - {"key":"sdewan.akraino.org/wait","operator":"In","values":["true"]}
  - name: namespace.cnf.sdewan.akraino.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service:
        name: sdewan-sync-webhook
        namespace: "sdewan-system"
        path: /inject
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
        - {"key":"kubernetes.io/metadata.name","operator":"In","values":["default"]}
        - {"key":"sdewan.akraino.org/wait","operator":"NotIn","values":["false"]}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [sdewan-sync]}
        - {"key":"sdewanPurpose","operator":"Exists"}
        - {"key":"sdewan.akraino.org/wait","operator":"NotIn","values":["false"]}
  - name: pod.cnf.sdewan.akraino.org
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service:
        name: sdewan-sync-webhook
        namespace: "sdewan-system"
        path: /inject
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
        - {"key":"kubernetes.io/metadata.name","operator":"In","values":["default"]}
        - {"key":"sdewan.akraino.org/wait","operator":"In","values":["false"]}
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [sdewan-sync]}
        - {"key":"sdewanPurpose","operator":"Exists"}
        - {"key":"sdewan.akraino.org/wait","operator":"In","values":["true"]}
---
# Source: sdewan-sync/templates/webhook.yaml
# For the pods that applications select. The controller keeps the entries, so there is no `webhooks` key to own them.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: sdewan-sync-selected
  labels:
    app.kubernetes.io/name: sdewan-sync
    app.kubernetes.io/instance: "sdewan-sync"
    app.kubernetes.io/version: "0.3.0"
