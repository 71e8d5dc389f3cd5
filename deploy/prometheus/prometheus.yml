# Scrapes one server that was started with --metrics. Copy the job and the rule file into your own configuration.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: outrider # the alert OutriderDown selects by this name
    static_configs:
      - targets: ["127.0.0.1:8080"]
    # With an API key:
    # authorization:
    #   credentials_file: /etc/prometheus/outrider.key
    # With --api-prefix /llm:
    # metrics_path: /llm/metrics
    # With TLS:
    # scheme: https
