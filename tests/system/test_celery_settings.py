"""An application's ordinary Celery settings and worker options, as they bear on flows."""

from datetime import UTC, datetime

import pytest
import tzlocal
from celery import Celery
from kombu import Exchange, Queue, binding

from orchestrator import Flow, Orchestrator, step
from orchestrator.testing import Harness
from orchestrator_stores.errors import ConfigurationError
from orchestrator_tasks import liveness, routing
from tests import rig
from tests.system import shop
from tests.system.deployment import DEFAULTS, QUICK


def assert_timed_out_once(site, run_id, seconds):
    run = site.wait_for(run_id, "paused")
    assert f"timeout of {seconds} s" in run.reason and "memory" not in run.reason
    assert site.attempts(run_id) == [("hold", "timeout")]
    assert site.began(run_id).count("hold") == 1


def test_a_workers_time_limit_is_the_timeout_of_its_steps_that_have_none(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, conf={"task_time_limit": 600})
    site.start_worker(concurrency=4, args=["--time-limit", "2"], wait=False)
    site.start_worker(concurrency=1, queues=["soft"], args=["--soft-time-limit", "1.5"], wait=False)

    interrupted, killed = site.start(shop.Hold(gate="never")), site.start(shop.Stubborn())
    own, soft = site.start(shop.Patient(seconds=2.5)), site.start(shop.Hold(gate="never"), queue="soft")
    moved = site.start(shop.Patient(seconds=0, then=2.5), queue="soft")

    assert_timed_out_once(site, interrupted, 2)
    assert_timed_out_once(site, killed, 2)
    assert_timed_out_once(site, soft, 1.5)
    site.wait_for(own)
    assert "timeout of 2 s" in site.wait_for(moved, "paused").reason  # not the 1.5 s of the worker that sent it


def test_annotations_give_steps_a_timeout_and_do_not_throttle_them(make_site, redis_server, postgres_url):
    conf = {"task_annotations": {"*": {"time_limit": 2, "rate_limit": "1/h", "acks_late": True}}}
    site = make_site(redis_server, postgres_url, settings={**QUICK, "resend_after": 3600}, conf=conf)
    site.start_worker()

    hung, orders = site.start(shop.Hold(gate="never")), [site.start(shop.Order()) for _ in range(3)]

    assert_timed_out_once(site, hung, 2)
    for order in orders:
        site.assert_completes_once(order)


class Checkout(Flow):
    @step
    def reserve(self, ctx):
        pass

    @step
    def charge(self, ctx):
        pass

    @step(queue="own")
    def ship(self, ctx):
        pass


def build(database="postgresql://unused", **conf):
    app = Celery(broker="memory://localhost/", set_as_current=False)
    app.conf.update(conf)
    flows = Orchestrator(app, database)
    flows.register(Checkout)
    return flows


def test_the_harness_applies_an_annotated_time_limit_to_each_step_of_an_express_flow():
    flows = build(task_annotations={"orchestrator.step": {"soft_time_limit": 100}})

    @flows.register
    class Quick(Flow, express=True):
        @step
        def first(self, ctx):
            pass

        @step
        def second(self, ctx):
            h.jump(101)

    with Harness(flows) as h:
        run = flows.start(Quick())
        h.drain()
        assert "timeout of 100 s" in flows.get(run.id).reason


def only_known_names(name, *args, **options):
    return {"orchestrator.step": "flows"}[name]


EVENTS = Exchange("events", "topic")
QUEUES = [Queue("celery"), Queue("money", EVENTS, "pay.#"), Queue("own")]


@pytest.mark.parametrize(
    ("conf", "options", "queues"),
    [
        ({"task_routes": {"Checkout.*": {"queue": "shop"}}}, {}, ["shop", "shop"]),
        ({"task_routes": {"Checkout.charge": "pay", "orchestrator.step": "flows"}}, {}, ["flows", "pay"]),
        ({"task_routes": {"orchestrator.step": "flows", "*": "rest"}}, {}, ["flows", "flows"]),
        ({"task_routes": {"Checkout.charge": "pay", "*": "rest"}}, {}, ["rest", "pay"]),
        ({"task_routes": {"Checkout.*": "shop"}}, {"queue": "given"}, ["given", "given"]),
        ({"task_routes": [only_known_names]}, {}, ["flows", "flows"]),
        (
            {"task_queues": QUEUES, "task_routes": {"*.charge": {"exchange": "events", "routing_key": "pay.card"}}},
            {},
            ["celery", "money"],
        ),
    ],
)
def test_task_routes_apply_to_the_names_that_flower_shows(conf, options, queues):
    flows, used = build(**conf), []
    with Harness(flows) as h:
        flows.start(Checkout(), **options)
        while h.messages:
            used.append(h.messages[0].queue)
            h.tick()

    assert used == [*queues, "own"]


def test_an_in_process_worker_consumes_the_queues_of_the_routes(sqlite_url):
    flows = build(sqlite_url, task_routes={"Checkout.charge": "pay"})
    with flows.worker():
        run = flows.start(Checkout())
        rig.eventually(lambda: flows.get(run.id).status == "finished")


def test_a_routed_step_runs_on_the_worker_of_its_queue(make_site, redis_server, postgres_url):
    site = make_site(redis_server, postgres_url, conf={"task_routes": {"Order.charge": {"queue": "payments"}}})
    site.start_worker(pool="solo", name="rest", queues=["celery"], wait=False)
    site.start_worker(pool="solo", name="payments", queues=["payments"], wait=False)

    run = site.wait_for(site.start(shop.Order())).id

    workers = [entry.worker for entry in site.flows.history(run) if entry.kind == "attempt"]
    assert workers == ["rest@localhost", "payments@localhost", "rest@localhost"]


@pytest.mark.parametrize(
    ("exchange", "key", "queue"),
    [
        ("events", "a.x.c", "one"),
        ("events", "b", "many"),
        ("events", "b.x.y", "many"),
        ("all", "x", "fan"),
        ("", "q", "q"),
    ],
)
def test_an_exchange_and_a_key_lead_to_the_queue_that_is_bound_to_them(exchange, key, queue):
    queues = [
        Queue("one", EVENTS, "a.*.c"),
        Queue("many", [binding(EVENTS, "b.#")]),
        Queue("fan", Exchange("all", "fanout")),
    ]
    app = build(task_queues=queues).app

    assert routing.queue_of(app, {"exchange": exchange, "routing_key": key}) == queue
    with pytest.raises(ValueError, match="no queue in task_queues"):
        routing.queue_of(app, {"exchange": "events", "routing_key": "a.c"})


@pytest.mark.parametrize(
    ("conf", "hour"), [({"enable_utc": False}, 0), ({}, 9), ({"enable_utc": False, "timezone": "Europe/Paris"}, 8)]
)
def test_a_schedule_is_in_the_zone_that_beat_uses(request, conf, hour):
    request.addfinalizer(tzlocal.reload_localzone)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        tzlocal.reload_localzone()
        flows = build(**conf)
        flows.schedule(Checkout, cron="0 9 * * *")
        with Harness(flows, now=datetime(2030, 1, 1, 12, tzinfo=UTC)) as h:
            h.advance(86400)
            assert [run.scheduled_for for run in flows.runs()] == [datetime(2030, 1, 2, hour, tzinfo=UTC)]


@pytest.mark.filterwarnings("ignore:task_always_eager has no effect")
def test_a_run_of_an_eager_application_says_at_once_why_it_waits(sqlite_url, caplog):
    flows = shop.build(f"redis://127.0.0.1:{rig.free_port()}", sqlite_url, {"task_always_eager": True}, DEFAULTS)

    run, _ = flows.start(shop.Hold()), flows.start(shop.Hold())

    assert "task_always_eager does not run flows" in flows.get(run.id).reason
    assert caplog.text.count("task_always_eager does not run flows") == 1


def test_an_eager_application_runs_flows_in_the_harness(caplog):
    flows = build(task_always_eager=True)
    with Harness(flows) as h:
        run = flows.start(Checkout())
        assert flows.get(run.id).reason is None
        h.drain()
        assert flows.get(run.id).status == "finished"
    assert "task_always_eager" not in caplog.text


def test_a_worker_names_the_private_attribute_that_its_celery_lacks(sqlite_url, monkeypatch):
    monkeypatch.delattr("celery.worker.request.Request._apply_result")
    monkeypatch.delattr("billiard.pool.ApplyResult._write_to")

    with (
        pytest.raises(ConfigurationError, match=r"Request\._apply_result, billiard.*_write_to"),
        build(sqlite_url).worker(),
    ):
        pass


@pytest.mark.parametrize(("own", "timeout"), [({}, 5), ({"socket_timeout": 60}, 60)])
def test_redis_gets_the_timeouts_that_namespaced_settings_leave_out(own, timeout):
    app = Celery(broker="redis://unused.invalid", set_as_current=False)
    app.config_from_object({"CELERY_BROKER_TRANSPORT_OPTIONS": dict(own)}, namespace="CELERY")

    liveness.set_redis_timeouts(app)

    assert app.connection_for_read().transport_options == {"socket_timeout": timeout, "socket_connect_timeout": 5}
