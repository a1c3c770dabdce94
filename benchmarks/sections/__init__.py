"""Each section is a function from a lab to a result. Its docstring is its method, and is printed with its figures."""

from benchmarks.sections import backlogs, canvas, comparison, endurance, pipelines, profile, signals, stored, streams

SECTIONS = {
    "throughput": comparison.throughput,
    "io": comparison.io,
    "fan-out": backlogs.fan_out,
    "canvas": canvas.canvas,
    "canvas-size": canvas.canvas_size,
    "fairness": backlogs.fairness,
    "profile": profile.profile,
    "trips": comparison.trips,
    "signal": signals.signal,
    "streams": streams.streams,
    "waiters": streams.waiters,
    "stored": stored.stored,
    "loop": endurance.loop,
    "soak": endurance.soak,
    "idle": endurance.idle,
    "pipelines": pipelines.pipelines,
}
