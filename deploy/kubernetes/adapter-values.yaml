# Values for the Helm chart of prometheus-adapter, which hands the metric to the autoscaler. It has not run in a cluster.
rules:
  custom:
    - seriesQuery: outrider_load_ratio{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
