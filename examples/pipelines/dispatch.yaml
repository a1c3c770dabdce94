inputs:
  - {name: order, type: string, required: true}
tasks:
  - type: race
    output: courier
    branches:
      - - {type: time/sleep, duration: 1h}
        - {type: core/var, value: Tortoise}
      - - {type: core/var, value: Hare}
  - type: cancellable
    event: order.withdrawn
    key: ${order}
    then: continue
    output: pickup
    tasks:
      - {type: time/sleep, duration: 4h}
      - {type: io/print, text: "${courier} has collected ${order}"}
outputs:
  - {name: courier, value: "${courier}"}
  - {name: withdrawn, value: "${pickup.cancelled}"}
