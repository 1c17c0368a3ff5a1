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
      - alert: SdewanNoRoute
        expr: sdewan_tables_without_route > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: CNF {{ $labels.cnf }} lacks a route for some steered traffic. Run `sdewan-sync check`.
      - alert: SdewanRouteFailing
        expr: sum(sdewan_routes{reason!="InSync"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some declared routes are not in place. Run `kubectl get sdewanroutes -A -o wide`.
      - alert: SdewanPodsNotAttached
        expr: sdewan_unattached_pods > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Some pods have no working link to their CNF. `sdewan-sync check` names them, and the cause.
      - alert: SdewanNoCnf
        expr: sdewan_applications{reason="NoCnf"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Some applications have no CNF. Run `kubectl get sdewanapplications -A -o wide`.
      - alert: SdewanReplicaFailing
        expr: sdewan_failing_replicas > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica of CNF {{ $labels.cnf }} cannot be kept in sync. Its applications' status says why.
      - alert: SdewanStaleRules
        # On a busy cluster some rule is always on its way out, so one change must also have waited for long.
        expr: sdewan_stale_rules > 0 and sdewan_oldest_waiting_change_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: CNF {{ $labels.cnf }} still steers addresses that it should not. Run `sdewan-sync check`.
      - alert: SdewanPodsHeld
        expr: sdewan_longest_held_pod_seconds > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A pod has waited over 5 minutes to be steered. `sdewan-sync check` names it.
      - alert: SdewanRemovalsPaused
        expr: sdewan_removals_paused > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No rule is being removed, because of {{ $labels.cause }}. The controller's log says what to do.
