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
            doubled, repeated, stuck = _ids(connection, "Transfer")[:3]
            auction, statement = _ids(connection, "Auction")[0], _ids(connection, "Statement")[0]
            for damage in (
                f"INSERT INTO ledger VALUES ('{doubled}', 'credit')",
                f"UPDATE orchestrator_history SET step = 'debit' WHERE run_id = '{repeated}'",
                f"UPDATE orchestrator_runs SET status = 'paused', ended_at = NULL WHERE id = '{stuck}'",
                "UPDATE accounts SET total = total + 1",
                f"INSERT INTO ledger SELECT id, 'reserve' FROM orchestrator_runs WHERE parent_id = '{auction}'",
                f"UPDATE orchestrator_streams SET value = '1' WHERE run_id = '{statement}'",
                "INSERT INTO payouts VALUES (1, 1), (2, 1), (3, 1)",
                "UPDATE orchestrator_runs SET result = '0' WHERE flow LIKE 'canvas%'",
                "DELETE FROM ledger WHERE step = 'tax'",
                "DELETE FROM orchestrator_runs WHERE flow = 'BrokeredTransfer' AND parent_id IS NOT NULL",
            ):
                connection.execute(sa.text(damage))
            connection.commit()
            found = audit.violations(connection, storm.flows, [*storm.load.started(), "no-such-run"])
            noticed = {line.partition(":")[0] for line in found}
        assert noticed == {
            *("lost", "starts", "ledger", "checkpoints", "stuck", "accounts", "children"),
            *("race", "stream", "limit", "canvas", "pipeline"),
        }


def _ids(connection, flow):
    query = "SELECT id FROM orchestrator_runs WHERE flow = :flow AND parent_id IS NULL"
    return connection.scalars(sa.text(query), {"flow": flow}).all()
