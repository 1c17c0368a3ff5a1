# promtool test rules deploy/alerts.test.yaml
rule_files: [helm/sdewan-sync/files/alerts.yaml]
tests:
  - name: A standby alone is no leader, and nor is a controller that is gone
    interval: 1m
    input_series:
      - {series: 'sdewan_leader{pod="a"}', values: 1x4 stale}
      - {series: 'sdewan_leader{pod="b"}', values: 0x9 stale}
    alert_rule_test:
      - {alertname: SdewanNoLeader, eval_time: 6m, exp_alerts: []}
      - alertname: SdewanNoLeader
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No sdewan-sync is leading, so new pods are not steered. Check its pods and their logs.
      - alertname: SdewanNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No sdewan-sync is leading, so new pods are not steered. Check its pods and their logs.
  - name: A lasting shortfall counts, and a brief one does not
    interval: 1m
    input_series:
      - {series: 'sdewan_wanted_addresses{cnf="edge/a"}', values: 5x10}
      - {series: 'sdewan_steered_addresses{cnf="edge/a"}', values: 4x10}
      - {series: 'sdewan_wanted_addresses{cnf="edge/b"}', values: 5x10}
      - {series: 'sdewan_steered_addresses{cnf="edge/b"}', values: 4 5 4 5 4}
    alert_rule_test:
      - {alertname: SdewanPodsNotSteered, eval_time: 1m, exp_alerts: []}
      - alertname: SdewanPodsNotSteered
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, cnf: edge/a}
            exp_annotations:
              summary: CNF edge/a lacks rules for some pods. Run `kubectl get sdewanapplications -A -o wide`.
  - name: An empty table counts, and one that was mended does not
    interval: 1m
    input_series:
      - {series: 'sdewan_tables_without_route{cnf="edge/a"}', values: 0 1x10}
      - {series: 'sdewan_tables_without_route{cnf="edge/b"}', values: 0 1 0x10}
    alert_rule_test:
      - {alertname: SdewanNoRoute, eval_time: 1m, exp_alerts: []}
      - alertname: SdewanNoRoute
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, cnf: edge/a}
            exp_annotations:
              summary: CNF edge/a lacks a route for some steered traffic. Run `sdewan-sync check`.
  - name: A declared route that is not in place counts, whatever its reason is from minute to minute
    interval: 1m
    input_series:
      - {series: 'sdewan_routes{reason="InSync"}', values: 2x10}
      - {series: 'sdewan_routes{reason="Syncing"}', values: _ 1 1 stale}
      - {series: 'sdewan_routes{reason="RouteNotAdded"}', values: _ _ _ 1x10}
    alert_rule_test:
      - {alertname: SdewanRouteFailing, eval_time: 5m, exp_alerts: []}
      - alertname: SdewanRouteFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some declared routes are not in place. Run `kubectl get sdewanroutes -A -o wide`.
  - name: A link that stays broken counts
    interval: 1m
    input_series:
      - {series: sdewan_unattached_pods, values: 1 0 2x10}
    alert_rule_test:
      - {alertname: SdewanPodsNotAttached, eval_time: 3m, exp_alerts: []}
      - alertname: SdewanPodsNotAttached
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Some pods have no working link to their CNF. `sdewan-sync check` names them, and the cause.
  - name: A deleted CNF leaves no series of its own
    interval: 1m
    input_series:
      - {series: 'sdewan_applications{reason="InSync"}', values: 3 1x10}
      - {series: 'sdewan_applications{reason="NoCnf"}', values: _ 2x10}
    alert_rule_test:
      - {alertname: SdewanNoCnf, eval_time: 2m, exp_alerts: []}
      - alertname: SdewanNoCnf
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, reason: NoCnf}
            exp_annotations:
              summary: Some applications have no CNF. Run `kubectl get sdewanapplications -A -o wide`.
  - name: A replica that restarts does not count
    interval: 1m
    input_series:
      - {series: 'sdewan_failing_replicas{cnf="edge/a"}', values: 1x10}
      - {series: 'sdewan_failing_replicas{cnf="edge/b"}', values: 1 1 0x10}
    alert_rule_test:
      - {alertname: SdewanReplicaFailing, eval_time: 4m, exp_alerts: []}
      - alertname: SdewanReplicaFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, cnf: edge/a}
            exp_annotations:
              summary: A replica of CNF edge/a cannot be kept in sync. Its applications' status says why.
  - name: Steady churn is not a stuck removal
    interval: 1m
    input_series:
      - {series: 'sdewan_stale_rules{cnf="edge/a"}', values: 1x10}
      - {series: 'sdewan_oldest_waiting_change_seconds{cnf="edge/a"}', values: 0+60x10}
      - {series: 'sdewan_stale_rules{cnf="edge/b"}', values: 3x10}
      - {series: 'sdewan_oldest_waiting_change_seconds{cnf="edge/b"}', values: 1x10}
    alert_rule_test:
      - {alertname: SdewanStaleRules, eval_time: 6m, exp_alerts: []}
      - alertname: SdewanStaleRules
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, cnf: edge/a}
            exp_annotations:
              summary: CNF edge/a still steers addresses that it should not. Run `sdewan-sync check`.
  - name: Pods that come and go are not held for long
    interval: 1m
    input_series:
      - {series: 'sdewan_held_pods', values: 4x20}
      - {series: 'sdewan_longest_held_pod_seconds', values: 2x9 60+60x10}
    alert_rule_test:
      - {alertname: SdewanPodsHeld, eval_time: 14m, exp_alerts: []}
      - alertname: SdewanPodsHeld
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A pod has waited over 5 minutes to be steered. `sdewan-sync check` names it.
  - name: Only the cause that holds is named
    interval: 1m
    input_series:
      - {series: 'sdewan_removals_paused{cause="crd_missing"}', values: 1x10}
      - {series: 'sdewan_removals_paused{cause="crd_deleting"}', values: 0x10}
    alert_rule_test:
      - {alertname: SdewanRemovalsPaused, eval_time: 4m, exp_alerts: []}
      - alertname: SdewanRemovalsPaused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, cause: crd_missing}
            exp_annotations:
              summary: No rule is being removed, because of crd_missing. The controller's log says what to do.
