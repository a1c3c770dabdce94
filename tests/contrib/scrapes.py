"""Reads Prometheus's text format."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, body):
        self.text = body.decode()
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series with these labels, or None if there is none."""
        found = [
            sample.value
            for sample in self.samples
            if sample.name == f"orchestrator_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(found) if found else None
