groups:
  - name: sdewan-sync
    rules:
      - alert: SdewanNoLeader
        expr: absent(sdewan_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No sdewan-sync is leading, so new pods are not steered. Check its pods and their logs.
      - alert: SdewanPodsNotSteered
        expr: sdewan_wanted_addresses > sdewan_steered_addresses
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: CNF {{ $labels.cnf }} lacks rules for some pods. Run `kubectl get sdewanapplications -A -o wide`.
      - alert: SdewanReplicaFailing
        expr: sdewan_failing_replicas > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica of CNF {{ $labels.cnf }} cannot be kept in sync. Its applications' status says why.
      - alert: SdewanRemovalsPaused
        expr: sdewan_removals_paused > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No rule is being removed, because of {{ $labels.cause }}. The controller's log says what to do.
