"""`python -m tests.system.stampede COUNT POLICY...`: so many processes start one flow for one hero at once.

Round N is for order N under the Nth policy. Each process prints what it got, and writes a line before and after.
"""

import multiprocessing
import os
import sys

import sqlalchemy as sa
from sqlalchemy.orm import Session

from orchestrator.errors import DuplicateRun
from tests.runtime.transactions.models import Line, Order
from tests.system.transactions_app import Checkout, app


def compete(barrier, policies):
    engine = sa.create_engine(os.environ["ORCHESTRATOR_DATABASE"])
    for number, policy in enumerate(policies, 1):
        with Session(engine) as session, session.begin():
            order = session.get(Order, number)
            session.add(Line(text=f"{number} before"))
            session.flush()
            barrier.wait(120)
            try:
                outcome = f"got {app.flows.start(Checkout(), hero=order, on_duplicate=policy).id}"
            except DuplicateRun as error:
                outcome = f"refused {error.run.id}"
            session.add(Line(text=f"{number} after"))
        os.write(1, f"{number} {outcome}\n".encode())


if __name__ == "__main__":
    forking, count = multiprocessing.get_context("fork"), int(sys.argv[1])
    barrier = forking.Barrier(count)
    rivals = [forking.Process(target=compete, args=(barrier, sys.argv[2:])) for _ in range(count)]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join()
    sys.exit(any(rival.exitcode for rival in rivals))
