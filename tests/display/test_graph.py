import itertools
import random
import re

import pytest
from click.testing import CliRunner

from orchestrator import Flow, Orchestrator, step
from orchestrator.authoring.descriptions import FlowDescription, definition_from, describe
from orchestrator.cli import main
from orchestrator.display import dump
from orchestrator.display.drawing import Mark, draw
from orchestrator.display.graph import END, START, Graph, Node, graph_of, mermaid
from orchestrator.testing import Harness
from tests.display import reacting
from tests.web.console import shop


@pytest.fixture
def flows():
    return shop.register(Orchestrator())


def graph_command(flows, name):
    return CliRunner().invoke(main, ["graph", name], obj=flows)


def test_the_command_prints_mermaid_without_a_database(flows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert graph_command(flows, "Checkout").stdout.splitlines() == [
        "flowchart TD",
        '    n0(["start"])',
        '    n1["reserve_stock<br/>undone by release_stock"]',
        '    n2["charge<br/>undone by refund"]',
        '    n3{{"review<br/>waits for approval<br/>within 2d"}}',
        '    n4["escalate"]',
        '    n5["ship"]',
        '    n6["send_receipt"]',
        '    n7(["end"])',
        "    n0 --> n1",
        "    n1 --> n2",
        "    n2 --> n3",
        "    n3 --> n5",
        '    n3 -. "deadline" .-> n4',
        '    n3 -. "fail" .-> n7',
        '    n4 -. "goto" .-> n3',
        "    n5 --> n6",
        "    n6 --> n7",
    ]


def test_the_command_draws_a_pipeline_and_suggests_a_name(flows):
    with Harness(flows):
        flows.pipelines.save("orders", shop.PIPELINE)
        drawn, mistyped = graph_command(flows, "orders").stdout, graph_command(flows, "Chekout")
    assert 'n3["Announce"]' in drawn and 'n2 -. "case" .-> n3' in drawn and "n2 --> n4" in drawn
    assert mistyped.exit_code == 2 and "Did you mean 'Checkout'?" in mistyped.stderr


def test_jumps_are_read_from_steps_and_from_the_methods_that_they_call(flows):
    @flows.register
    class Triage(Flow):
        urgent: bool = False

        @step
        def sort(self, ctx):
            return self.route(ctx)

        def route(self, context):
            return context.goto(self.fast if self.urgent else "slow")

        @step(branch=True)
        def fast(self, ctx):
            return ctx.finish()

        @step
        def slow(self, ctx):
            return ctx.repeat(60) if self.urgent else ctx.goto("fast")

    edges = graph_of(flows.engine.registry.named("Triage"), [("slow", "sort")]).edges
    assert edges == {
        (START, "sort"): "next",
        ("sort", "slow"): "next",
        ("sort", "fast"): "goto",
        ("fast", END): "finish",
        ("slow", "fast"): "goto",
        ("slow", "slow"): "repeat",
        ("slow", "sort"): "goto",
    }


def test_a_name_cannot_add_to_the_chart():
    text = mermaid(Graph({"a": Node('"]\nclick n0 href "x" <b>')}))
    assert text.splitlines()[1:] == ['    n0["#34;#93;#10;click n0 href #34;x#34; #60;b#62;"]']


def corners(path):
    x = y = 0
    for command, numbers in re.findall(r"([MHVQ])([\d -]+)", path):
        values = list(map(int, numbers.split()))
        x, y = (values[0], y) if command == "H" else (x, values[0]) if command == "V" else values[-2:]
        yield x, y


def test_in_any_graph_no_line_crosses_a_step_and_no_steps_overlap():
    chance = random.Random(0)
    for _ in range(200):
        names = [f"s{number}" for number in range(chance.randint(1, 9))]
        nodes = {name: Node(name, branch=name != "s0" and chance.random() < 0.4) for name in names}
        edges = {(chance.choice(names), chance.choice([*names, END])): "goto" for _ in range(12)}
        graph = Graph({START: Node("start"), **nodes, END: Node("end")}, {(START, "s0"): "next", **edges})
        drawing = draw(graph, dict.fromkeys(graph.nodes, Mark("idle", "")))
        assert len({(box.x, box.y) for box in drawing.boxes}) == len(graph.nodes)
        for line in drawing.lines:
            for (x1, y1), (x2, y2) in itertools.pairwise(corners(line.path)):
                assert 0 <= x2 <= drawing.width and 0 <= y2 <= drawing.height
                for box in drawing.boxes:
                    across = min(x1, x2) < box.x + box.width and max(x1, x2) > box.x
                    assert not (across and min(y1, y2) < box.y + box.height and max(y1, y2) > box.y), graph


@pytest.mark.parametrize("described", [False, True])
def test_handlers_and_races_are_drawn_and_dumped_with_or_without_the_code(described):
    engine = reacting.register(Orchestrator()).engine

    def definition(name):
        own = engine.registry.named(name)
        stored = FlowDescription.model_validate_json(describe(own, lambda label: "celery").model_dump_json())
        return definition_from(stored, lambda: engine.bounds) if described else own

    graph = graph_of(definition("Dunning"))
    leading_out = {edge: why for edge, why in graph.edges.items() if graph.nodes[edge[0]].handler}
    assert leading_out == {("@paid", "thank"): "goto", ("@stop", END): "cancel"}
    assert 'n4>"paid<br/>on event paid or settled<br/>at any step"]' in mermaid(graph)
    assert '"ask<br/>races its children<br/>its children can be undone"' in mermaid(graph_of(definition("Tender")))

    paid = dump.describe(definition("Dunning"))["handlers"][0]
    assert (paid["signals"], paid["events"], paid["goto"]) == (["settled"], ["paid"], ["thank"])
    assert [each["race"] for each in dump.describe(definition("Tender"))["steps"]] == [True, False]
