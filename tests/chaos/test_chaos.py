import sqlalchemy as sa

from tests.chaos import audit
from tests.chaos.faults import FAULTS
from tests.chaos.storm import Storm
from tests.system.deployment import QUICK


def test_every_kind_of_fault_leaves_each_step_booked_once(redis_server, postgres_server):
    # The faults come so close together that one healthy step could be hit four times.
    with Storm(redis_server, postgres_server, seed=1, settings={**QUICK, "max_recoveries": 20}) as storm:
        assert storm.run(runs=200, faults=len(FAULTS), patience=90) == []
        assert len(storm.injected) == len(FAULTS)

        with storm.sql.connect() as connection:
            assert audit.totals(connection)["attempts lost and recovered"] > 0
            doubled, repeated, stuck = storm.started[3:6]
            for damage in (
                f"INSERT INTO ledger VALUES ('{doubled}', 'credit')",
                f"UPDATE orchestrator_history SET step = 'debit' WHERE run_id = '{repeated}'",
                f"UPDATE orchestrator_runs SET status = 'paused', ended_at = NULL WHERE id = '{stuck}'",
                "UPDATE accounts SET total = total + 1",
            ):
                connection.execute(sa.text(damage))
            noticed = {line.partition(":")[0] for line in audit.violations(connection, ["no-such-run"])}
        assert noticed == {"lost", "ledger", "checkpoints", "stuck", "accounts"}
