"""Results that are too large to hold at once are read in batches, and still behave as a list."""

import tracemalloc

import pytest

from orchestrator import ChildResult, Flow, step
from orchestrator.worker import child_results
from orchestrator_stores.db import schema
from tests.system.cluster import FULL


@pytest.fixture
def flow_settings():
    return {"max_state_bytes": 120_000}


@pytest.fixture
def join(flows):
    """`join(h, use)` gives `use` the flow and context of a step that follows a spawn, and returns the run."""

    @flows.register
    class Page(Flow):
        n: int
        size: int

        @step
        def render(self, ctx):
            return ctx.finish([self.n, "x" * self.size])

    def run(harness, use, count=12, size=30_000, on_error="fail"):
        @flows.register
        class Book(Flow):
            pages: list = []

            @step
            def fan(self, ctx):
                return ctx.spawn([Page(n=n, size=size) for n in range(count)], on_error=on_error)

            @step
            def bind(self, ctx):
                return use(self, ctx)

        started = flows.start(Book())
        harness.drain()
        return flows.get(started.id)

    return run


@pytest.fixture
def _small_batches(monkeypatch):
    monkeypatch.setattr(child_results, "_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(child_results, "_BATCH_BYTES", 140_000)


@pytest.mark.usefixtures("_small_batches")
def test_they_behave_as_a_list_on_every_database(each, join):
    expected = [[n, "x" * 30_000] for n in range(12)]

    def use(flow, ctx):
        results = ctx.results
        first, *_, last = results
        assert not isinstance(results, list)
        assert (len(results), first, last, results[-2], results[5]) == (12, *(expected[n] for n in (0, 11, 10, 5)))
        assert (results[3:9:2], results[::-1], list(reversed(results))) == (expected[3:9:2], *[expected[::-1]] * 2)
        assert [results == expected, expected == results, results != expected[1:]] == [True] * 3
        assert (expected[7] in results, results.index(expected[7]), results.count(expected[7])) == (True, 7, 1)
        assert (results + [1], [1] + results) == ([*expected, 1], [1, *expected])  # noqa: RUF005
        with pytest.raises(IndexError):
            results[12]
        results.sort(reverse=True)
        assert (results.pop(), len(results), results[0]) == (expected[0], 11, expected[11])
        return ctx.finish("checked")

    run = join(each, use)
    assert (run.reason, run.result) == (None, "checked")


@pytest.mark.usefixtures("_small_batches")
def test_collected_results_are_read_in_batches_too(h, join):
    def use(flow, ctx):
        return ctx.finish(ctx.results[11] == ChildResult(True, [11, "x" * 30_000], None))

    assert join(h, use, on_error="collect").result is True


@pytest.mark.usefixtures("_small_batches")
@pytest.mark.parametrize(
    "use", [lambda flow, ctx: ctx.finish({"all": ctx.results}), lambda flow, ctx: setattr(flow, "pages", ctx.results)]
)
def test_saving_all_of_them_is_refused_as_too_large(h, join, use):
    assert "over the limit of 120,000 bytes" in join(h, use).reason


@pytest.mark.usefixtures("_small_batches")
def test_results_that_can_be_saved_are_a_plain_list(h, join):
    def use(flow, ctx):
        flow.pages = ctx.results
        return ctx.finish([type(ctx.results).__name__, ctx.results])

    run = join(h, use, count=3)
    assert run.result == ["list", run.state["pages"]]
    assert len(run.state["pages"]) == 3


@pytest.mark.usefixtures("_small_batches")
def test_children_that_are_pruned_during_the_reading_are_an_error(flows, h, join):
    def use(flow, ctx):
        results = ctx.results
        with flows.engine.database.transaction() as connection:
            connection.execute(schema.runs.delete().where(schema.runs.c.child_no == 6))
        return ctx.finish(sum(1 for _ in results))

    assert "have been pruned" in join(h, use).reason


@pytest.mark.full_size
def test_memory_stays_flat(h, join):
    count = 10_000 if FULL else 150

    def use(flow, ctx):
        tracemalloc.start()
        try:
            total = sum(len(text) for _, text in ctx.results)
            return ctx.finish([total, tracemalloc.get_traced_memory()[1]])
        finally:
            tracemalloc.stop()

    total, peak = join(h, use, count=count, size=100_000).result
    print(f"{count:,} results of 100 KB: {peak / 2**20:.1f} MB at most")
    assert total == count * 100_000
    assert peak < 10 * 2**20
