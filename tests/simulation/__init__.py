"""A seeded simulation of the real engine and store, with a simulated broker, clock and processes.

    python -m tests.simulation --schedules 1000 --seed 1

A schedule starts a few random flows (`shapes`), makes random moves (`moves`) while their steps misbehave (`conduct`),
then stops all faults and lets every run end (`calm`). Each task, sweep and call is a process (`processes`) that may
crash, lose its database or be overtaken on either side of every commit and publish (`world`). The `audit` reads the
tables after each commit, and holds them against what the steps and callers saw (`promises`, and for their own
features `handling`, `branches`, `undoing` and `debouncing`).
"""
