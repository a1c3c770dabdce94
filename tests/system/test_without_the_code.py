"""This process has only the URLs of the database and the broker. A real worker has the flow."""

import pytest
import sqlalchemy as sa
from celery import Celery
from sqlalchemy.orm import Session

from orchestrator import Orchestrator
from orchestrator.errors import StateError, UnknownFlow
from tests.rig import eventually


def test_it_starts_a_flow_in_its_transaction_signals_it_and_reads_its_result(make_setup, redis_server, postgres_url):
    with Celery(broker=redis_server.url, set_as_current=False) as app:
        flows = Orchestrator(app, postgres_url)
        flows.migrate()
        with pytest.raises(UnknownFlow):
            flows.start("Doc")
        make_setup("tests.system.documents_app", redis_server, postgres_url).start_worker(pool="threads")

        engine = sa.create_engine(flows.engine.database.url)
        with Session(engine) as session:
            with pytest.raises(StateError, match=r"titel: Extra inputs are not permitted\. Did you mean 'title'"):
                flows.start("Doc", state={"titel": "Terms"}, session=session)
            flows.start("Doc", state={"title": "Draft"}, session=session)
            session.rollback()
            run = flows.start("Doc", state={"title": "Terms"}, session=session)
            assert flows.runs() == []
            session.commit()
        with pytest.raises(StateError, match="ok: Input should be a valid boolean"):
            flows.signal(run.id, "approval", {"ok": "perhaps"})
        flows.signal(run.id, "approval", {"ok": True})

        assert flows.result(run.id, timeout=60) == {"title": "Terms", "pages": 1, "ok": True}
        assert [each.id for each in flows.runs()] == [run.id]
        assert eventually(lambda: flows.dump()["schedules"])[0]["when"] == "cron 0 0 1 1 * UTC"
        engine.dispose()
        flows.engine.database.close()
