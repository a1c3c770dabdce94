"""An action on one run: its confirmation, and carrying it out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from django import forms
from django.contrib import messages
from django.http import Http404

from orchestrator import errors
from orchestrator.client import actions, browsing, reading, selection, signalling
from orchestrator.client.targets import RunTarget, target_for
from orchestrator.contrib.django import models
from orchestrator.contrib.django.admin import seen, values
from orchestrator.contrib.django.admin.call import Call
from orchestrator.display import consequences
from orchestrator.display.graph import title_of
from orchestrator.display.text import counted, safe
from orchestrator_stores.enums import Status


def offered(call: Call, detail: browsing.RunDetail) -> list[str]:
    """The actions that make sense for the run and that the user may take, but for signals."""
    row = detail.row
    names = [name for name in actions.available(call.engine, row) if name not in ("wake", "patch")]
    if row.status.ended and browsing.restarted_instead(call.engine, row):
        names = []
    if actions.can_wake(row, call.now):
        names.insert(0, "wake")
    if actions.can_patch(call.engine, row):
        names.append("patch")
    return [name for name in [*names, "erase"] if call.may(name)]


def signals(detail: browsing.RunDetail) -> list[str]:
    """The signals that the run's step waits for, and those that its flow has a handler for."""
    if detail.definition is None or detail.run.status.ended:
        return []
    names = dict.fromkeys([*detail.signals, *detail.definition.handlers])
    return [name for name in names if name in detail.definition.signals]


def reason_input() -> Any:
    return forms.CharField(required=False, max_length=1000, widget=forms.TextInput({"class": "vLargeTextField"}))


def erase(call: Call, run_id: str, *, force: bool = False) -> int:
    """The history goes with the run, so the admin's own log keeps who erased it."""
    erased = call.flows.erase(run_id, force=force)
    if erased:
        call.admin.log_deletions(call.request, [models.Run(id=run_id)])
    return erased


class _Confirmation(ABC):
    def __init__(self, call: Call, name: str, detail: browsing.RunDetail) -> None:
        self.call, self.engine, self.name, self.detail, self.row = call, call.engine, name, detail, detail.row
        self.label = name.capitalize()

    def is_offered(self) -> bool:
        return self.name in offered(self.call, self.detail)

    def as_seen(self) -> Any:
        """What must still hold when the form comes back, as a JSON value. The other methods get it as `saw`."""
        return None

    @abstractmethod
    def sentences(self) -> list[str]: ...

    @abstractmethod
    def inputs(self, saw: Any) -> dict[str, Any]: ...

    @abstractmethod
    def perform(self, form: Any, saw: Any) -> Any:
        """Returns the response."""

    def done(self, run_id: str, message: str) -> Any:
        return self.call.redirect(self.call.url("change", run_id), message)


class _Operation(_Confirmation):
    """One of `actions.ACTIONS`."""

    def as_seen(self) -> Any:
        return seen.from_target(target_for(self.name, self.row, self.detail.last_entry))

    def sentences(self) -> list[str]:
        return consequences.of_one(self.engine, self.name, self.row)

    def inputs(self, saw: Any) -> dict[str, Any]:
        name, row, is_ending = self.name, self.row, not selection.can_cancel_gently(self.row)
        inputs = {}
        if name in ("pause", "cancel"):
            inputs["reason"] = reason_input()
        if name == "cancel":
            label = "By force: at once, without hooks or compensations"
            inputs["force"] = forms.BooleanField(label=label, required=is_ending and not row.status.ended)
        definition = self.detail.definition
        may_jump = name == "restart" or (name == "resume" and row.status is Status.PAUSED and not is_ending)
        if may_jump and definition and definition.takes_jumps:
            needed = name == "restart" and bool(row.cleanup.compensated)
            choices = [("", "Choose a step" if needed else "Where it stopped")]
            choices += [(step, safe(title_of(definition, step))) for step in definition.targets]
            inputs["step"] = forms.ChoiceField(label="Go on at", choices=choices, required=needed)
        if name == "restart" and self.detail.restarted:
            inputs["again"] = forms.BooleanField(label="It was restarted before. Do it once more.")
        return inputs

    def perform(self, form: Any, saw: Any) -> Any:
        if self.name == "restart" and (ancestor := browsing.restarted_instead(self.engine, self.row)):
            named = consequences.named(ancestor)
            raise errors.InvalidTransition(f"A restart of this child would never reach {named}. Go to that run.")
        given = form.cleaned_data
        action = actions.action_named(
            self.name,
            by=self.call.by,
            reason=given.get("reason"),
            force=given.get("force", False),
            to_step=given.get("step") or None,
        )
        run = actions.perform(self.engine, action, seen.to_target(saw))
        if self.name == "restart":
            return self.done(run.id, "The run was restarted. This is the new one.")
        if self.name in ("pause", "cancel") and run.status not in (Status.PAUSED, Status.CANCELLED):
            return self.done(run.id, f"The run will be {actions.DONE[self.name]} once its present work has ended.")
        return self.done(run.id, f"The run was {actions.DONE[self.name]}.")


class _Patch(_Confirmation):
    def _fields(self) -> values.Shown:
        return values.shown_fields(reading.snapshots(self.engine, [self.row])[0])

    def as_seen(self) -> Any:
        target = RunTarget(self.row.id, visit=self.row.visit, last_entry=self.detail.last_entry)
        return {"target": seen.from_target(target), "fields": self._fields()}

    def sentences(self) -> list[str]:
        return consequences.of_one(self.engine, "patch", self.row)

    def inputs(self, saw: Any) -> dict[str, Any]:
        return values.patch_inputs(saw["fields"])

    def perform(self, form: Any, saw: Any) -> Any:
        changes, now = values.changes_in(form.data, saw["fields"]), self._fields()
        for name in changes:
            if now.get(name) != saw["fields"][name]:
                raise errors.InvalidTransition(f"{name} has changed since you opened the form. Look at it again.")
        actions.perform(self.engine, actions.Patch.of(changes, self.call.by), seen.to_target(saw["target"]))
        return self.done(self.row.id, f"The run was patched: {', '.join(changes)}.")


class _Signal(_Confirmation):
    def __init__(self, call: Call, name: str, detail: browsing.RunDetail) -> None:
        super().__init__(call, name, detail)
        known = detail.definition.signals if detail.definition else {}
        if call.request.GET.get("signal") not in known:
            raise Http404("The flow has no such signal.")
        self.signal = known[call.request.GET["signal"]]
        self.label = f"Send {self.signal.name}"

    def is_offered(self) -> bool:
        return self.signal.name in signals(self.detail)

    def as_seen(self) -> Any:
        return [self.row.visit, self.detail.answers]

    def sentences(self) -> list[str]:
        return ["The signal is refused if the run has moved on, or has been sent another, since you opened this page."]

    def inputs(self, saw: Any) -> dict[str, Any]:
        return {"payload": values.payload_input(self.signal)}

    def perform(self, form: Any, saw: Any) -> Any:
        (visit, answers), name = saw, self.signal.name
        payload = values.payload_in(form.cleaned_data["payload"], self.signal)
        signalling.signal(self.engine, self.row.id, name, payload, None, visit, None, by=self.call.by, answers=answers)
        return self.done(self.row.id, f"The signal {name} was sent.")


class _Erase(_Confirmation):
    def sentences(self) -> list[str]:
        total = self.call.flows.erase(self.row.id, dry_run=True, force=True)
        return [*consequences.of_one(self.engine, "erase", self.row), f"This erases {counted(total, 'run')}."]

    def inputs(self, saw: Any) -> dict[str, Any]:
        try:
            self.call.flows.erase(self.row.id, dry_run=True)
        except errors.InvalidTransition:
            # Stopping a live run is an operator's business too.
            if not self.call.may("cancel"):
                raise
            label = "By force: it or a related run is live, and no hook or compensation will run"
            return {"force": forms.BooleanField(label=label)}
        return {}

    def perform(self, form: Any, saw: Any) -> Any:
        erased = erase(self.call, self.row.id, force=form.cleaned_data.get("force", False))
        return self.call.redirect(self.call.url("changelist"), f"Erased {counted(erased, 'run')}.")


_KINDS: dict[str, type[_Confirmation]] = {
    **dict.fromkeys(actions.ACTIONS, _Operation),
    "patch": _Patch,
    "signal": _Signal,
    "erase": _Erase,
}


def action_page(call: Call, run_id: str, name: str) -> Any:
    if name not in _KINDS:
        raise Http404("Runs have no such action.")
    call.require(name)
    detail = call.detail(run_id, 1)
    try:
        return _confirm(call, _KINDS[name](call, name, detail))
    except (errors.InvalidTransition, errors.DuplicateRun, errors.UnknownFlow) as error:
        problem = f"Nothing was changed. {call.masked_text(detail.run.id, error)}"
        return call.redirect(call.url("change", detail.run.id), problem, messages.ERROR)


def _confirm(call: Call, confirmation: _Confirmation) -> Any:
    request, run, name = call.request, confirmation.detail.run, confirmation.name
    purpose, posted = f"{confirmation.label} {run.id}", request.method == "POST"
    if not posted and not confirmation.is_offered():
        raise errors.InvalidTransition(f"The run is {run.status} at {run.step}, where that cannot be done.")
    saw = seen.loads(purpose, request.POST.get("seen", "")) if posted else confirmation.as_seen()
    form = forms.Form(request.POST if posted else None)
    form.fields.update(confirmation.inputs(saw))
    if form.is_valid():
        try:
            return confirmation.perform(form, saw)
        except errors.InvalidInput as error:
            form.add_error(None, call.masked_text(run.id, error))
    return call.page(
        "confirm.html",
        f"{confirmation.label}: {consequences.named(confirmation.row)}",
        sentences=confirmation.sentences(),
        # A mask in the run's key or reason could be copied into a field.
        rows=[] if name == "patch" else call.rows([run]),
        form=form,
        hidden={"seen": seen.dumps(purpose, saw)}.items(),
        button=confirmation.label if name in ("signal", "skip") else f"{confirmation.label} run",
        dangerous=name in ("cancel", "skip", "erase"),
        back=call.url("change", run.id),
    )
