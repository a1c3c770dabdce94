"""One action on the runs that were ticked. The confirmation carries their targets, so just those are acted on."""

from __future__ import annotations

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponseRedirect

from orchestrator.client import actions, browsing, bulk_actions, reading, selection
from orchestrator.client.targets import RunTarget
from orchestrator.contrib.django.admin import acting, seen
from orchestrator.contrib.django.admin.call import Call
from orchestrator.display import consequences
from orchestrator.display.text import counted
from orchestrator.errors import InvalidTransition
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow

ACTIONS = (*actions.ACTIONS, "erase")
_DONE = {**actions.DONE, "erase": "erased"}


def selection_page(call: Call) -> Any:
    """The query is that of the list, to which it goes back."""
    request = call.request
    name, back = request.POST.get("action"), call.url("changelist", **request.GET.dict())
    if request.method != "POST":
        return HttpResponseRedirect(back)
    if name not in ACTIONS:
        return call.redirect(back, "Choose an action. Nothing was changed.", messages.WARNING)
    call.require(name)
    form = forms.Form(request.POST if "seen" in request.POST else None)
    if name in ("pause", "cancel"):
        form.fields["reason"] = acting.reason_input()
    if form.is_bound:
        targets = [seen.to_target(each) for each in seen.loads(name, request.POST["seen"])]
        ticked = [target.run_id for target in targets]
    else:
        ticked = [reading.run_id_of(text) for text in request.POST.getlist("_selected_action")]
    runs = {run.id: run for run in call.runs(ticked)}
    rows = browsing.rows(call.engine, list(runs))
    if not form.is_bound:
        targets = _targets(call, name, rows)
    targets = [target for target in targets if target.run_id in runs]
    if not targets:
        return call.redirect(back, f"No selected run can be {_DONE[name]}. Nothing was changed.", messages.WARNING)
    if form.is_valid():
        return _perform(call, name, targets, form.cleaned_data.get("reason"), back)

    chosen = {target.run_id for target in targets}
    sentences = consequences.of_many(call.engine, name, [row for row in rows if row.id in chosen])
    if left_out := len(set(ticked)) - len(chosen):
        sentences.append(f"This leaves out {counted(left_out, 'selected run')} that cannot be {_DONE[name]} here.")
    label = f"{name.capitalize()} {counted(len(targets), 'run')}"
    return call.page(
        "confirm.html",
        label,
        sentences=sentences,
        rows=call.rows(run for run in runs.values() if run.id in chosen),
        form=form,
        hidden={"action": name, "seen": seen.dumps(name, [seen.from_target(each) for each in targets])}.items(),
        button=label,
        dangerous=name in ("cancel", "skip", "erase"),
        back=back,
    )


def _targets(call: Call, name: str, rows: list[RunRow]) -> list[RunTarget]:
    """Those of the runs that the action fits, oldest first."""
    rows = rows[::-1]
    if name == "erase":
        return [RunTarget(row.id) for row in rows if row.status.ended]
    if name == "wake":
        return bulk_actions.select_among(call.engine, name, [row for row in rows if actions.can_wake(row, call.now)])
    return [each.target for each in selection.among(call.engine, name, rows, list(Status), None)]


def _perform(call: Call, name: str, targets: list[RunTarget], reason: str | None, back: str) -> Any:
    if name == "erase":
        report = _erase(call, targets)
    else:
        report = bulk_actions.perform_many(call.engine, actions.action_named(name, by=call.by, reason=reason), targets)
    summary = f"{_DONE[name].capitalize()} {counted(len(report.done), 'run')}."
    if not report.refused:
        return call.redirect(back, summary)
    refused = [(key[-8:], call.url("change", key), call.masked_text(key, why)) for key, why in report.refused.items()]
    problem = f"{summary} Refused {counted(len(refused), 'run')}:"
    return call.page("problem.html", f"Not every run was {_DONE[name]}", problem=problem, refused=refused, back=back)


def _erase(call: Call, targets: list[RunTarget]) -> bulk_actions.BulkReport:
    report = bulk_actions.BulkReport([target.run_id for target in targets])
    for run_id in report.matched:
        try:
            acting.erase(call, run_id)
        except InvalidTransition as error:
            report.refused[run_id] = str(error)
        else:
            report.done.append(run_id)
    return report
