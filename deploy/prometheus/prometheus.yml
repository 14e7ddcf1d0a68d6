global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: callgate
    static_configs:
      - targets: ["gateway-1:8080", "gateway-2:8080"]
