apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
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
        description: >-
          The work of one node's agent, named after the node. The controller writes it,
          and users do not.
        properties:
          spec:
            description: >-
              The links that end on this node. The agent lets go at once of a pod or replica
              that is not listed. It takes a missing resource for an empty one only after 10 s,
              since deleting the CRD deletes its resources too.
            properties:
              excluded:
                description: "Ranges that never enter a link: the cluster's, the API server's addresses and link-local ones."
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
                      description: One for each CNF. The destinations of different links do not overlap.
                      items:
                        properties:
                          cnf:
                            description: The CNF's sdewanPurpose.
                            type: string
                          replicas:
                            description: >-
                              The addresses of the replicas that may be used, best first. With none, the
                              traffic is refused.
                            items:
                              format: ipv4
                              type: string
                            type: array
                          traffic:
                            description: "What enters the link: whatever matches any of these."
                            items:
                              properties:
                                destinations:
                                  description: >-
                                    IPv4 ranges, from which the applications' exclusions have been taken.
                                    Everywhere is 0.0.0.0/0.
                                  items:
                                    type: string
                                  type: array
                                ports:
                                  description: Destination ports. With none, every protocol and port enters.
                                  items:
                                    properties:
                                      endPort:
                                        description: The last port, which may be the first. A whole protocol is 1 to 65535.
                                        format: uint16
                                        maximum: 65535.0
                                        minimum: 1.0
                                        type: integer
                                      port:
                                        description: The first port.
                                        format: uint16
                                        maximum: 65535.0
                                        minimum: 1.0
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
                      description: >-
                        Any text that changes with what is asked for this pod. The agent repeats it in
                        the pod's status.
                      type: string
                    uid:
                      description: The pod's uid, by which the agent finds its network namespace.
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
                maximum: 65535.0
                minimum: 1.0
                type: integer
              replicas:
                description: >-
                  The replicas on this node that serve attached pods. One that is terminating
                  stays until its pod is gone.
                items:
                  properties:
                    address:
                      description: The pod's primary IPv4 address.
                      format: ipv4
                      type: string
                    devices:
                      description: >-
                        The devices that the attached applications' tables use. What comes from a link
                        is forwarded only by these, and never by lo.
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
                      description: >-
                        The addresses of all the attached pods of this CNF, on any node. The replica
                        takes packets from no other.
                      items:
                        format: ipv4
                        type: string
                      type: array
                    uid:
                      description: The uid of the replica's pod, by which the agent finds its network namespace.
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
            description: >-
              What the node's agent has done, and what its probes show. Only that agent
              writes it.
            nullable: true
            properties:
              agentUid:
                default: ""
                description: >-
                  The uid of the agent's pod that wrote this. It holds only while that pod is
                  ready.
                type: string
              observedGeneration:
                default: 0
                description: The generation that the agent has read. Its work on that may still be under way.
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
                            description: >-
                              Whether full-sized probes come back from that replica. False with no fault
                              means that the first are under way.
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
                                description: NoReplica, ProbesLost, NoNamespace, Unsupported, Forbidden, PortInUse or Failed.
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
                            description: Whether the link's traffic enters the link or is dropped, so that none can leak.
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
                description: >-
                  The uids of pods that are not in the observed generation, and may still hold a
                  part of a link.
                items:
                  type: string
                type: array
              replicas:
                default: []
                description: The replicas of the spec that the agent has worked on.
                items:
                  properties:
                    fault:
                      description: Why the replica's end of the links is not set up. With none, it is.
                      nullable: true
                      properties:
                        detail:
                          description: What failed, in a few words.
                          type: string
                        reason:
                          description: NoReplica, ProbesLost, NoNamespace, Unsupported, Forbidden, PortInUse or Failed.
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
