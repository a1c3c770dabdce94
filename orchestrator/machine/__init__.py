"""The state machine. It does no I/O and calls no user code.

`decide.py` says what each happening does. `draft.py` holds the moves that they share, and `outside.py` the
happenings that come from outside a step: operators, messages and the sweeper.
"""
