"""`orchestrator graph`: a flow's steps as a Mermaid flowchart."""

from __future__ import annotations

import click

from orchestrator.authoring.definition import Definition
from orchestrator.cli.application import pass_flows
from orchestrator.display.graph import graph_of, mermaid
from orchestrator.errors import ConfigurationError, DatabaseUnavailable, InvalidInput, SchemaError, UnknownFlow
from orchestrator.facade import Orchestrator


@click.command()
@click.argument("flow")
@pass_flows
def graph(flows: Orchestrator, flow: str) -> None:
    """Print the steps of FLOW as a Mermaid flowchart. FLOW is a flow's name or a saved pipeline's id.

    A flow needs no database. Its jumps are read from its source, so one to a computed name is not drawn.
    """
    click.echo(mermaid(graph_of(_definition(flows, flow))))


def _definition(flows: Orchestrator, name: str) -> Definition:
    if name.startswith("pipeline:"):
        return flows.pipelines.definition(name.removeprefix("pipeline:"))
    try:
        return flows.engine.registry.named(name)
    except UnknownFlow as no_flow:
        try:
            return flows.pipelines.definition(name)
        except (UnknownFlow, InvalidInput):
            raise UnknownFlow(f"{no_flow} No pipeline has that id either.") from None
        except (ConfigurationError, DatabaseUnavailable, SchemaError) as error:
            raise UnknownFlow(f"{no_flow} Pipelines could not be looked up: {error}") from None
