# Alert rules for Prometheus. Name this file under `rule_files`.
groups:
  - name: podline
    rules:
      - alert: PodlineHasNoReplica
        expr: max by (job) (podline:replicas{state="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready. /cluster says why.
      - alert: PodlineReplicasKeepFailing
        expr: max by (job, cause) (increase(podline:replica_restarts_total{cause!="drain"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: More than five replicas were lost within half an hour, without notice.
      - alert: PodlinePoisonousRequest
        expr: sum by (job) (increase(podline:requests_poisonous_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request crashed replicas. Their logs have the cause, which is worth a bug report.
      - alert: PodlineRequestsWait
        expr: histogram_quantile(0.9, sum by (job, le) (rate(podline:queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the requests wait more than 5 s for a replica. Add replicas.
      - alert: PodlineIngressLags
        expr: >-
          histogram_quantile(0.99, sum by (job, ingress, le) (rate(podline:event_loop_lag_seconds_bucket[5m]))) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An ingress's event loop is behind, so its streams stutter. Add ingresses.
