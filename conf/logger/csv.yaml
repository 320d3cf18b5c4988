# Only logs/version_0/metrics.csv in the run directory, which every run writes.
{}
