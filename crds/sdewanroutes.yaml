apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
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
        description: >-
          A way into the WAN, which is kept in routing table 40 of every replica of an
          SD-WAN CNF.
        properties:
          spec:
            description: Which destinations a CNF sends out by which of its devices.
            properties:
              cnfPurpose:
                description: The sdewanPurpose of the CNF, which must be in this resource's namespace.
                maxLength: 63
                minLength: 1
                pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                type: string
              destinations:
                description: >-
                  One to 64 IPv4 ranges or addresses, such as 10.20.0.0/16. 0.0.0.0/0 is the
                  default route.
                items:
                  maxLength: 253
                  type: string
                  x-kubernetes-validations:
                  - message: >-
                      must be an IPv4 range or address, such as 10.20.0.0/16; IPv6 and host names are
                      not steered
                    rule: >-
                      self.matches('^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(/(3[0-2]|[12]?[0-9]))?$')
                maxItems: 64
                minItems: 1
                type: array
              device:
                description: The name of the CNF's network device that the traffic leaves by, such as net1.
                maxLength: 15
                pattern: ^[A-Za-z0-9_][-A-Za-z0-9_.]{0,14}$
                type: string
              gateway:
                description: >-
                  The next router's IPv4 address, which must be on the device's link. Left out,
                  the destinations are on the link themselves, as for a tunnel.
                maxLength: 253
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be one IPv4 address, such as 198.51.100.1
                  rule: >-
                    self == '' ||
                    self.matches('^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])$')
              whenDown:
                description: >-
                  What becomes of steered traffic while the device is down. With Drop, the
                  default, it fails at once. With FallThrough it takes a wider route, or else leaves the
                  CNF unsteered. A single address always falls through.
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
                description: "`Ready`, which is `True` exactly when the state is `In Sync`."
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
                      description: The cause in one word. The troubleshooting page has an entry for each.
                      type: string
                    status:
                      description: "`True`, `False` or `Unknown`."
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
                description: >-
                  The cause of any state but `In Sync`, and what to do about it. With `In Sync`,
                  advice.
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
                      description: Whether the pod is ready. Only ready replicas decide the route's state.
                      type: boolean
                    reason:
                      description: Why it is failing, in one word.
                      nullable: true
                      type: string
                    state:
                      description: "`InSync`, `Syncing` or `Failing`."
                      type: string
                  required:
                  - address
                  - name
                  - ready
                  - state
                  type: object
                type: array
              state:
                description: "`In Sync`, `Trying to apply`, `Being delete`, or `Unknown status` until the controller has seen the resource."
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
