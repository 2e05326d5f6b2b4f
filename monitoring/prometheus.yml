# Scrapes one site, and through it the whole fleet. Give it a token that can only look, beside this file:
#   waypost token create prometheus --look > prometheus.token

rule_files: [alerts.yml]

scrape_configs:
  - job_name: waypost
    scrape_interval: 1m
    authorization:
      credentials_file: prometheus.token
    # Leave this out at any further site that you scrape, or each will ask all the others too.
    params:
      fleet: ["true"]
    static_configs:
      - targets: ["127.0.0.1:7480"]
