# Scrapes one site, and through it the whole fleet. Create a read-only token next to this file:
#   waypost token create prometheus --look > prometheus.token

rule_files: [alerts.yml]

scrape_configs:
  - job_name: waypost
    scrape_interval: 1m
    authorization:
      credentials_file: prometheus.token
    # Set this for only one of the sites that you scrape. Every site that has it polls all the others.
    params:
      fleet: ["true"]
    static_configs:
      - targets: ["127.0.0.1:7480"]
