# Scrapes the cluster of ../compose.yaml through its published ports. docs/monitoring.md adds logins and TLS.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One job for each cluster, with "tabletd" in its name, holding both coordinators and servers.
  - job_name: tabletd
    static_configs:
      - targets: [127.0.0.1:9131, 127.0.0.1:9231, 127.0.0.1:9331, 127.0.0.1:9121, 127.0.0.1:9221, 127.0.0.1:9321]
