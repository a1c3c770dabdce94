"""Reads for people: the console's lists, jobs and gauges."""
