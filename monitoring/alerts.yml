# Example Prometheus alerts. The times suit sites that are normally online; lengthen them for sites that seldom are.

groups:
  - name: waypost-site
    rules:
      - alert: WaypostDown
        expr: up{job="waypost"} == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer"

      # This rule covers every problem that `waypost doctor` can find, and takes its severity from the finding.
      - alert: WaypostFinding
        expr: waypost_findings > 0
        for: 5m
        annotations:
          summary: "{{ $labels.kind }} at {{ $labels.instance }}: run `waypost doctor` there"

      - alert: WaypostRestarting
        expr: resets(waypost_uptime_seconds[30m]) >= 3
        labels: { severity: critical }
        annotations:
          summary: "The agent at {{ $labels.instance }} keeps restarting"

      - alert: WaypostLinkFlapping
        expr: increase(waypost_link_connections_total[30m]) > 10
        labels: { severity: warning }
        annotations:
          summary: "The link to {{ $labels.peer }} keeps going down"

      - alert: WaypostOldMessages
        expr: waypost_destination_oldest_seconds > 6 * 3600
        labels: { severity: warning }
        annotations:
          summary: "Messages for {{ $labels.destination }} have waited over six hours"

      - alert: WaypostQueueGrowing
        expr: >
          waypost_queue_messages{state="ready"} > 1000
          and deriv(waypost_queue_messages{state="ready"}[15m]) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The consumers of {{ $labels.queue }} are falling behind"

      - alert: WaypostContractMissed
        expr: sum without (result) (increase(waypost_contract_messages_total{result=~"late|refused"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Messages under the contract {{ $labels.contract }} were late or refused"

  # These rules need the `fleet` parameter. A site that is only cut off behind an unreachable site raises no alert.
  - name: waypost-fleet
    rules:
      - alert: WaypostSiteInTrouble
        expr: waypost_fleet_condition{condition=~"critical|unreachable"}
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The site {{ $labels.site }} is {{ $labels.condition }}"

      - alert: WaypostSiteSilent
        expr: waypost_fleet_age_seconds > 3 * 86400
        labels: { severity: warning }
        annotations:
          summary: "Nothing has been heard from {{ $labels.site }} for three days"
