"""Redis behind Sentinel."""

import contextlib

from tests import rig
from tests.rig.ports import HOST
from tests.system import shop


def sentinel_for(primary, folder):
    port, config = rig.free_port(), folder / "sentinel.conf"
    lines = [
        f"bind {HOST}",
        f"port {port}",
        f"sentinel monitor shop {HOST} {primary.port} 1",
        "sentinel down-after-milliseconds shop 2000",
        "sentinel failover-timeout shop 5000",
    ]
    config.write_text("\n".join(lines) + "\n")
    command = [rig.require_program("redis-server"), config, "--sentinel"]
    return port, rig.Process(command, name="sentinel", cwd=folder, ready_log="+slave")


def test_runs_go_on_when_sentinel_promotes_a_replica(make_site, postgres_url, tmp_path):
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(rig.RedisServer("--repl-diskless-sync-delay", "0"))
        replica = stack.enter_context(rig.RedisServer("--replicaof", HOST, primary.port))
        replica.wait_for_log("Finished with success")
        port, sentinel = sentinel_for(primary, tmp_path)
        stack.enter_context(sentinel)
        url = f"sentinel://{HOST}:{rig.free_port()};sentinel://{HOST}:{port}"  # the first is down
        conf = {"broker_transport_options": {"master_name": "shop"}}
        site = make_site(primary, postgres_url, conf=conf, broker_url=url)
        worker = site.start_worker()
        running = site.start(shop.Order(gate="go"))
        site.wait_for_step(running, "charge")

        primary.kill()
        during = site.start(shop.Order())
        sentinel.wait_for_log("+switch-master")
        site.open("go")

        for run in (running, during):
            site.assert_completes_once(run)
            assert site.began(run) == ["reserve", "charge", "ship"]
        rig.eventually(lambda: site.start(shop.Hold(), queue="unserved") and replica.client.llen("unserved"))
        assert worker.stop() == 0
