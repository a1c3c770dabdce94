"""What 0.1.0 documented and stored must keep working.

`record.py` ran the flows of `shop.py` on 0.1.0, stopped them in every position, and saved the rows and the broker's
messages in `v0_1_0/`. It then let 0.1.0 finish them, and saved what came of it. The tests finish the same rows with
today's code, and expect the same.

The tests and `shop.py` use only documented names and plain SQL. Never edit `v0_1_0/` by hand to make a test pass.
"""
