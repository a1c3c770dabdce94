"""The state machine: `next_action` says what a worker should do, and `decide` what follows. It does no I/O."""
