"""The Prometheus metrics of one server."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from oodlab.scoring.guard import Verdict


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("oodlab_requests", "Requests to /predict by HTTP status", ["status"], registry=registry)
        self.request_seconds = Histogram("oodlab_request_seconds", "Latency of /predict", registry=registry)
        self.queue_length = Gauge("oodlab_queue_length", "Uploaded images without a verdict", registry=registry)
        self.batch_size = Histogram(
            "oodlab_batch_size", "Images per batch", buckets=[2**power for power in range(8)], registry=registry
        )
        self.drift = Gauge("oodlab_drift", "1 while the drift alarm is active", registry=registry)
        self.drift_alarms = Counter("oodlab_drift_alarms", "Drift alarms raised", registry=registry)
        self._verdicts = Counter("oodlab_verdicts", "Verdicts by class", ["verdict", "label"], registry=registry)
        self._p_values = Histogram(
            "oodlab_p_value", "The verdicts' p-values", buckets=(0.01, 0.05, 0.1, 0.25, 0.5, 0.75), registry=registry
        )

    def record_verdict(self, verdict: Verdict) -> None:
        # The library escapes quotes and newlines, but a directory name that is not UTF-8 has surrogates.
        self._verdicts.labels(verdict.verdict, (verdict.label or "").encode(errors="backslashreplace").decode()).inc()
        if verdict.p_value is not None:
            self._p_values.observe(verdict.p_value)
