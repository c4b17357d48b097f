# Alert rules for Prometheus. Name this file under `rule_files`.
# An alert about one of several models has its `model_name`.
groups:
  - name: podline
    rules:
      # A job is Podline's if its name says so, or if it had Podline's series within the last day.
      - alert: PodlineIsGone
        expr: >-
          group by (job) (up{job=~".*podline.*"} or present_over_time(podline:replicas{state="ready"}[1d]))
          unless on (job) podline:replicas
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer Prometheus, so no other alert can fire.
      - alert: PodlineModelIsNotServing
        expr: max by (job, model_name) (podline:condition{condition="not_serving"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the model can take a request. `podline status` says why.
      # A model that has scaled to zero needs none, and one that wakes may first have to buy a slice.
      - alert: PodlineHasNoReplica
        expr: >-
          max by (job, model_name) (podline:replicas{state="ready"}) == 0
          unless max by (job, model_name) (podline:condition{condition=~"idle|paused|not_serving"}) == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The model has long been waiting for a replica. `podline status` says how far it is.
      - alert: PodlineDatabaseIsDown
        expr: max by (job) (podline:database_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The database is out of reach. Requests are served, but changes and a restart would fail.
      - alert: PodlineIsDegraded
        expr: max by (job, model_name) (podline:condition{condition="degraded"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A pool is below its least size, or a replica lacks weights. `podline status` says which.
      - alert: PodlineIngressIsSilent
        expr: max by (job) (avg_over_time(podline:ingresses_left_out[10m])) > 0.25
        labels: {severity: warning}
        annotations:
          summary: An ingress often fails to give its series in time, so the dashboard shows too little.
      - alert: PodlineReplicasKeepFailing
        expr: >-
          sum by (job, model_name)
          (max by (job, model_name, cause) (increase(podline:replica_restarts_total{cause!="drain"}[30m]))) > 5
        labels: {severity: warning}
        annotations:
          summary: More than five replicas were lost within half an hour, without notice.
      - alert: PodlinePoisonousRequest
        expr: sum by (job, model_name) (increase(podline:requests_poisonous_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request crashed replicas. Their logs have the cause, which is worth a bug report.
      - alert: PodlineRequestsWait
        expr: >-
          histogram_quantile(0.9, sum by (job, model_name, le) (rate(podline:queue_time_seconds_bucket[5m]))) > 5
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
