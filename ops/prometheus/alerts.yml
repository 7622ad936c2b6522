# Every exporter of one Redis reports the same figures, so rules take the max over instances.
# Ages are compared with each queue's or tenant's alert_age, which is set in the policy and not here.
groups:
  - name: fairqueue
    rules:
      # One rule has every cause that pages, so that a change of cause does not restart its wait.
      - alert: FairqueueLate
        expr: |
          max by (job, queue) (fairqueue_oldest_age_seconds)
          and on (job, queue) fairqueue_late{cause!="one_tenant"} == 1
        for: 1m
        labels:
          severity: page
        annotations:
          summary: Queue {{ $labels.queue }} is late for several tenants or for one with its own alert_age, or is not moving.
          runbook: docs/runbook.md#fairqueuelate

      # An older tenant that has its own alert_age is not the late one, or this would be a page.
      - alert: FairqueueTenantLate
        expr: |
          topk by (job, queue) (1,
            max by (job, queue, tenant) (fairqueue_tenant_oldest_age_seconds)
            unless on (job, queue, tenant) fairqueue_tenant_alert_age_seconds
          )
          and on (job, queue) fairqueue_late{cause="one_tenant"} == 1
        for: 5m
        labels:
          severity: ticket
        annotations:
          summary: Only tenant {{ $labels.tenant }} is late in queue {{ $labels.queue }}.
          runbook: docs/runbook.md#fairqueuetenantlate

      - alert: FairqueueNoWorker
        expr: |
          max by (job, queue) (fairqueue_workers) == 0
          and on (job, queue) (fairqueue_oldest_age_seconds > 0 or fairqueue_stock_tasks > 0)
        for: 5m
        labels:
          severity: page
        annotations:
          summary: Queue {{ $labels.queue }} has work and no worker.
          runbook: docs/runbook.md#fairqueuenoworker

      # The worst age is 0 when all the waiting work has an alert_age of "never".
      - alert: FairqueueClassStarved
        expr: |
          max by (job, queue) (fairqueue_oldest_age_seconds) > 900
          and on (job, queue) increase(fairqueue_worker_seconds_total[15m]) == 0
          and on (job) increase(fairqueue_worker_seconds_total[15m]) > 0
          unless on (job, queue) fairqueue_worst_age_seconds == 0
        for: 1m
        labels:
          severity: ticket
        annotations:
          summary: Queue {{ $labels.queue }} has had no worker time for 15 minutes, while others had.
          runbook: docs/runbook.md#fairqueueclassstarved

      - alert: FairqueueReservationsDoNotFit
        expr: max by (job, queue) (fairqueue_missing_slots) > 0
        for: 15m
        labels:
          severity: ticket
        annotations:
          summary: Queue {{ $labels.queue }} has too few live slots for those that it keeps.
          runbook: docs/runbook.md#fairqueuereservationsdonotfit

      # Scheduled and held tasks are arrivals too, so the runnable backlog must have grown as well.
      - alert: FairqueueArrivalsAboveService
        expr: |
          max by (job, queue) (rate(fairqueue_accepted_tasks_total[10m]))
            > 1.1 * max by (job, queue) (sum without (outcome) (rate(fairqueue_served_tasks_total[10m])))
          and on (job, queue)
            fairqueue_queued_tasks - fairqueue_held_tasks
              > fairqueue_queued_tasks offset 10m - fairqueue_held_tasks offset 10m
        for: 15m
        labels:
          severity: ticket
        annotations:
          summary: Queue {{ $labels.queue }} takes in more than it serves, and its backlog grows.
          runbook: docs/runbook.md#fairqueuearrivalsaboveservice

      # A rate or a quota that refuses is a plan at work, and no fault.
      - alert: FairqueueRefusing
        expr: |
          max by (job, queue, reason) (rate(fairqueue_refusals_total{reason!~"rate|quota"}[5m])) > 0
        for: 10m
        labels:
          severity: ticket
        annotations:
          summary: Queue {{ $labels.queue }} keeps refusing work ({{ $labels.reason }}).
          runbook: docs/runbook.md#fairqueuerefusing

      - alert: FairqueueExpiring
        expr: |
          max by (job, queue) (rate(fairqueue_expired_tasks_total[5m]))
            > 0.01 * max by (job, queue) (rate(fairqueue_accepted_tasks_total[5m]))
        for: 10m
        labels:
          severity: ticket
        annotations:
          summary: More than 1% of the tasks of queue {{ $labels.queue }} expire before they start.
          runbook: docs/runbook.md#fairqueueexpiring

      - alert: FairqueueDeadTasks
        expr: max by (job) (fairqueue_dead_list_tasks) > 0
        labels:
          severity: ticket
        annotations:
          summary: The dead list has tasks that nobody has retried or dropped.
          runbook: docs/runbook.md#fairqueuedeadtasks

      - alert: FairqueueRedisUnreadable
        expr: max by (job) (fairqueue_up) == 0
        for: 2m
        labels:
          severity: page
        annotations:
          summary: No exporter can read Redis, so the other alerts are blind.
          runbook: docs/runbook.md#fairqueueredisunreadable

      # The min, so that one exporter which alone cannot reach a node pages nobody.
      - alert: FairqueueShardDown
        expr: min by (job) (fairqueue_shards_down) > 0
        for: 1m
        labels:
          severity: page
        annotations:
          summary: Some of the Cluster's shards do not answer, so their tenants are not served.
          runbook: docs/runbook.md#fairqueuesharddown

      - alert: FairqueueExporterDown
        expr: |
          max by (job) (up{job=~".*fairqueue.*"}) == 0
          or (absent(fairqueue_up) unless on () up{job=~".*fairqueue.*"} == 0)
        for: 5m
        labels:
          severity: page
        annotations:
          summary: No exporter is being scraped, so the other alerts are blind.
          runbook: docs/runbook.md#fairqueueexporterdown
