apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.vramshare.io
spec:
  group: vramshare.io
  names:
    kind: GpuNode
    plural: gpunodes
    singular: gpunode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.agent.state
      name: Agent
      type: string
    - jsonPath: .status.cards
      name: Cards
      type: string
    - jsonPath: .status.models
      name: Model
      type: string
    - jsonPath: .status.capacity
      name: Capacity
      type: string
    - jsonPath: .status.booked
      name: Booked
      type: string
    - jsonPath: .status.largestFree
      name: Largest-Free
      type: string
    - jsonPath: .status.pods
      name: Pods
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.agent.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "The ledger of one node: its GPU cards, and the memory reserved on them."
        properties:
          spec:
            description: A node's cards, and the memory reserved on them.
            properties:
              agent:
                description: What the node's agent last said of itself.
                properties:
                  aliyunUnit:
                    default: GiB
                    description: What one of aliyun.com/gpu-mem means on this node.
                    enum:
                    - GiB
                    - MiB
                    type: string
                  features:
                    description: >-
                      What this agent can do. A pod that requires a feature goes only where it is
                      listed.
                    items:
                      type: string
                    type: array
                  memoryCapProblem:
                    description: Why pods that should be capped run uncapped here.
                    nullable: true
                    type: string
                  message:
                    description: Why the node takes no pods, or a warning.
                    nullable: true
                    type: string
                  nvidiaPlugin:
                    description: Whether another plugin serves nvidia.com/gpu on the node.
                    type: boolean
                  registeredAt:
                    description: When the agent last registered with the kubelet.
                    format: date-time
                    nullable: true
                    type: string
                  state:
                    description: >-
                      Starting, Serving, NoDriver, NoCards, WaitingForOldPlugin or Stopped. Only
                      Serving takes pods.
                    type: string
                required:
                - state
                type: object
                x-kubernetes-preserve-unknown-fields: true
              cards:
                default: []
                description: The cards that the agent shares.
                items:
                  description: >-
                    A physical GPU, or a MIG slice of one. A slice has the index, the minor number
                    and the fault of its parent.
                  properties:
                    capacityMib:
                      description: >-
                        The total, less the driver's reserved memory, what it takes for processes, and
                        the headroom.
                      format: int64
                      minimum: 0.0
                      type: integer
                    fault:
                      description: Why the card is withdrawn, in words.
                      type: string
                    faultReason:
                      description: "The same for programs: Lost or Unhealthy for a failure, and Excluded, MigMode or ComputeMode for a setting."
                      nullable: true
                      type: string
                    headroomMib:
                      description: Kept back for outside memory.
                      format: int64
                      minimum: 0.0
                      type: integer
                    index:
                      description: The index that nvidia-smi shows. It can shift, so nothing is booked by it.
                      format: int64
                      minimum: 0.0
                      type: integer
                    lendableMib:
                      description: |-
                        The most that the agent has lent, or may lend before it writes again. A pod that needs some of it waits until the
                        agent has lowered this.
                      format: int64
                      minimum: 0.0
                      type: integer
                    links:
                      description: |-
                        How well it is connected to each card of this list, in order and with spaces between: 1 to 6 over PCIe,
                        above 10 over NVLink.
                      type: string
                    minor:
                      description: The N of /dev/nvidiaN.
                      format: int64
                      minimum: 0.0
                      type: integer
                    model:
                      type: string
                    outsideMib:
                      description: |-
                        Held outside any share, by other processes or by pods beyond their bookings. What the headroom does not absorb
                        is not handed out.
                      format: int64
                      minimum: 0.0
                      type: integer
                    shortMib:
                      description: How much of the memory that its running pods have booked is held by others.
                      format: int64
                      minimum: 0.0
                      type: integer
                    slice:
                      description: What makes a card a MIG slice.
                      nullable: true
                      properties:
                        caps:
                          description: The N of each /dev/nvidia-caps/nvidia-capN that gives access to it.
                          items:
                            format: int64
                            minimum: 0.0
                            type: integer
                          type: array
                        index:
                          description: Its index within that card, as nvidia-smi shows it.
                          format: int64
                          minimum: 0.0
                          type: integer
                        parent:
                          description: The UUID of the physical card.
                          type: string
                        part:
                          description: Its part of the card's memory, in millionths.
                          format: int64
                          minimum: 0.0
                          type: integer
                        profile:
                          description: As in 3g.20gb.
                          type: string
                      required:
                      - index
                      - parent
                      - part
                      - profile
                      type: object
                    totalMib:
                      description: An amount of memory in mebibytes.
                      format: int64
                      minimum: 0.0
                      type: integer
                    uuid:
                      type: string
                  required:
                  - capacityMib
                  - index
                  - minor
                  - model
                  - totalMib
                  - uuid
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              claimPauses:
                additionalProperties:
                  description: A time in which no pod may claim a card for having waited long.
                  properties:
                    id:
                      description: >-
                        The id and the namespace of the claim that came to nothing. Other pods get
                        their turn first.
                      type: string
                    namespace:
                      type: string
                    until:
                      description: MicroTime is version of Time with microsecond level precision.
                      format: date-time
                      type: string
                  required:
                  - id
                  - namespace
                  - until
                  type: object
                description: "By UUID: the cards that have lately idled in vain for a pod that had waited long."
                type: object
              claims:
                description: The waiting pods for which cards are being emptied.
                items:
                  description: >-
                    Memory that goes to one waiting pod as it comes free, and to no other pod of
                    its priority or lower.
                  properties:
                    at:
                      description: When it was made.
                      format: date-time
                      type: string
                    cards:
                      additionalProperties:
                        description: An amount of memory in mebibytes.
                        format: int64
                        minimum: 0.0
                        type: integer
                      description: MiB by card UUID.
                      type: object
                    compute:
                      description: Its share of each card's time, in millionths.
                      properties:
                        critical:
                          description: Whether its neighbours stand back while it has work, within its guarantee.
                          type: boolean
                        guarantee:
                          description: >-
                            What it gets whenever it has work. A card's guarantees add up to all of its
                            time at most.
                          format: int64
                          minimum: 0.0
                          nullable: true
                          type: integer
                        limit:
                          description: "The most that it gets. Absent: the whole card."
                          format: int64
                          minimum: 0.0
                          nullable: true
                          type: integer
                      type: object
                    empties:
                      description: "Where the cards are to be emptied, by moving their pods: Consolidation or Rebalance."
                      nullable: true
                      type: string
                    exclusive:
                      description: Whether the pod will hold its cards alone.
                      type: boolean
                    id:
                      description: The id that the pod's reservation will have.
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                    owner:
                      description: "Where the room is held for the victim's replacement: the digest of their controller."
                      type: string
                    preempts:
                      description: >-
                        Whether the room is made by preemption. Otherwise the pod has waited long, and
                        the cards drain by themselves.
                      type: boolean
                    priority:
                      description: The pod's priority, or the lowest in its group.
                      format: int64
                      type: integer
                    victims:
                      description: The UIDs of the only pods that may be evicted for it.
                      items:
                        type: string
                      type: array
                  required:
                  - at
                  - cards
                  - id
                  - name
                  - namespace
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              cordonReasons:
                additionalProperties:
                  type: string
                description: Why they were closed, by UUID, where the operator said.
                type: object
              cordoned:
                description: The UUIDs of cards that an operator has closed to new pods.
                items:
                  type: string
                type: array
              reservations:
                default: []
                items:
                  description: Memory held for one pod.
                  properties:
                    at:
                      description: When it was made.
                      format: date-time
                      type: string
                    cards:
                      additionalProperties:
                        description: An amount of memory in mebibytes.
                        format: int64
                        minimum: 0.0
                        type: integer
                      description: MiB by card UUID.
                      type: object
                    compute:
                      description: Its share of each card's time, in millionths.
                      properties:
                        critical:
                          description: Whether its neighbours stand back while it has work, within its guarantee.
                          type: boolean
                        guarantee:
                          description: >-
                            What it gets whenever it has work. A card's guarantees add up to all of its
                            time at most.
                          format: int64
                          minimum: 0.0
                          nullable: true
                          type: integer
                        limit:
                          description: "The most that it gets. Absent: the whole card."
                          format: int64
                          minimum: 0.0
                          nullable: true
                          type: integer
                      type: object
                    cpuMilli:
                      description: "Until it starts: the pod's CPU request."
                      format: int64
                      minimum: 0.0
                      type: integer
                    exclusive:
                      description: Whether the pod holds its cards alone, whatever their capacity becomes.
                      type: boolean
                    fixed:
                      description: >-
                        The pod has asked to borrow or to be resized, and its containers started with
                        no means to.
                      type: boolean
                    id:
                      type: string
                    idle:
                      description: "While it is recalled: the pod has had no work for a minute."
                      type: boolean
                    lastWakeMs:
                      description: How long the latest of those calls was held.
                      format: int64
                      minimum: 0.0
                      type: integer
                    limitMib:
                      description: How much of each card the pod may hold, with what it borrows.
                      format: int64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    loans:
                      additionalProperties:
                        description: An amount of memory in mebibytes.
                        format: int64
                        minimum: 0.0
                        type: integer
                      description: The MiB that the pod has been lent beyond its size, by card UUID.
                      type: object
                    memoryMib:
                      description: "Until it starts: the pod's request for the node's own memory."
                      format: int64
                      minimum: 0.0
                      type: integer
                    namespace:
                      type: string
                    overdue:
                      description: >-
                        It has waited for so long that the memory counts as its loan, and other
                        borrowers may be evicted for it.
                      type: boolean
                    owner:
                      description: |-
                        Until it starts: a digest of the pod's controller or labels. The pod may not exist yet, so this and the
                        next two fields stand in for it.
                      type: string
                    pod:
                      description: >-
                        The pod whose containers were given the cards. Its presence marks the
                        reservation as started.
                      nullable: true
                      properties:
                        name:
                          type: string
                        uid:
                          type: string
                      required:
                      - name
                      - uid
                      type: object
                    priority:
                      description: The pod's priority.
                      format: int64
                      type: integer
                    protected:
                      description: The pod cannot be evicted, so what it has already borrowed counts as booked.
                      type: boolean
                    recalled:
                      description: >-
                        The pod uses all of a loan, and the card has less unbooked memory than it has
                        lent.
                      type: boolean
                    resizeMib:
                      description: >-
                        The size on each card that the pod is resized to. Until the agent has put it in
                        force, the larger size is booked.
                      format: int64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    suspendAfterSeconds:
                      description: >-
                        After so long with no CUDA call, the pod may be suspended for another that
                        wants its loan.
                      format: int64
                      minimum: 0.0
                      nullable: true
                      type: integer
                    suspendedMib:
                      description: What the pod's suspended processes have moved to the host's memory.
                      format: int64
                      minimum: 0.0
                      type: integer
                    suspensions:
                      description: How often it has been suspended.
                      format: int64
                      minimum: 0.0
                      type: integer
                    uncapped:
                      description: "Set while a pod that is to be capped is not: StartedWithout, FilesLost or Bypassed."
                      nullable: true
                      type: string
                    uncounted:
                      description: |-
                        The scheduler does not count this memory: the webhook never saw the pod, or the pod was force-deleted and
                        its containers still run.
                      type: boolean
                    unplanned:
                      description: |-
                        The pod was bound with no reservation here, or a withdrawn one. A change of the node's labels that shuts it
                        out may be under way, so the agent waits for the reconciler to confirm the pod.
                      type: boolean
                    unsuspendable:
                      description: Why the pod cannot be suspended.
                      nullable: true
                      type: string
                    violation:
                      description: >-
                        Set while the pod is outside its share for longer than the grace period, or
                        while that card is short.
                      nullable: true
                      properties:
                        card:
                          description: The card's UUID.
                          type: string
                        kind:
                          description: OverShare, WrongCard or NoShare.
                          type: string
                        seenAt:
                          description: The time of a reading that showed it. Nobody is evicted on an old one.
                          format: date-time
                          type: string
                        usedMib:
                          description: An amount of memory in mebibytes.
                          format: int64
                          minimum: 0.0
                          type: integer
                      required:
                      - card
                      - kind
                      - seenAt
                      - usedMib
                      type: object
                    waitsToWake:
                      description: A CUDA call waits, because the card has no room for the pod to wake.
                      type: boolean
                    wakes:
                      description: How often one of its processes has woken.
                      format: int64
                      minimum: 0.0
                      type: integer
                    withdrawnAt:
                      description: >-
                        When the reconciler began to take it back. The memory stays held until the pod
                        is known not to be bound.
                      format: date-time
                      nullable: true
                      type: string
                  required:
                  - at
                  - cards
                  - id
                  - namespace
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              strays:
                description: >-
                  The pods that use a card and have no share, named as a reservation's violation
                  is.
                items:
                  description: A pod that uses a card, and has no share.
                  properties:
                    namespace:
                      type: string
                    pod:
                      properties:
                        name:
                          type: string
                        uid:
                          type: string
                      required:
                      - name
                      - uid
                      type: object
                    violation:
                      properties:
                        card:
                          description: The card's UUID.
                          type: string
                        kind:
                          description: OverShare, WrongCard or NoShare.
                          type: string
                        seenAt:
                          description: The time of a reading that showed it. Nobody is evicted on an old one.
                          format: date-time
                          type: string
                        usedMib:
                          description: An amount of memory in mebibytes.
                          format: int64
                          minimum: 0.0
                          type: integer
                      required:
                      - card
                      - kind
                      - seenAt
                      - usedMib
                      type: object
                  required:
                  - namespace
                  - pod
                  - violation
                  type: object
                type: array
            required:
            - agent
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: Totals for `kubectl get`, derived from the spec on every write.
            nullable: true
            properties:
              booked:
                default: ""
                type: string
              capacity:
                default: ""
                type: string
              cards:
                default: ""
                description: Cards in service, over all cards.
                type: string
              largestFree:
                default: ""
                type: string
              models:
                default: ""
                type: string
              pods:
                default: 0
                format: int64
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: GpuNode
        type: object
    served: true
    storage: true
