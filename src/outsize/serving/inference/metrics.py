"""What the server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60)


class Metrics:
    """The server's counters and gauges."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        self.requests = Counter("outsize_requests", "Replies to a POST.", ["route", "status"], registry=own)
        self.seconds = Histogram("outsize_request_seconds", "Of a prediction.", buckets=_SECONDS, registry=own)
        self.batches = Histogram(
            "outsize_batch_samples", "In one batch.", buckets=[2**n for n in range(11)], registry=own
        )
        self.waiting = Gauge("outsize_waiting_requests", "Taken in, and not yet answered.", registry=own)
        self.version = Gauge("outsize_model_version", "Of the weights that are live.", registry=own)
        self.memory = Gauge("outsize_memory_bytes", "Held, and allowed.", ["kind"], registry=own)
        self.examples = Counter("outsize_examples", "Stored for learning.", registry=own)
        self.rounds = Counter("outsize_learning_rounds", "By their verdict.", ["verdict"], registry=own)
