"""State in the wrong place, and side effects where they may be repeated."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from orchestrator.check.calls import Call
from orchestrator.check.model import CONDITIONS, IN_FLOW, WORKING, Model
from orchestrator.check.rules.effects import (
    STARTS,
    Change,
    acts,
    changes,
    is_orm_write,
    joins_checkpoint,
    shared_state,
)
from orchestrator.check.rules.registry import Hit, Hits, at_call, rule
from orchestrator.check.syntax import Scope, alternatives, argument, last_name, spelling
from orchestrator.check.values import CONTEXT, Api, Pattern

_IDENTITY = re.compile(
    r"(x|parent)?(tenant|org|organi[sz]ation|account|workspace|team|user|actor|principal|session|request|"
    r"correlation|causation|trace|span|run)(id|uuid|key|name|slug)?|trace(parent|state)|baggage|locale"
)
_RUN_CONTEXT = Pattern(f"{CONTEXT}.context{{,.*,[]*}}")
_HERO = Pattern(f"{CONTEXT}.hero{{,.*}}")


@rule("ORC005", "warning", "An on_enter hook whose side effect a crash would repeat")
def repeatable_entry(model: Model) -> Hits:
    def uses_key(scope: Scope) -> bool:
        unseen = [call for call in model.graph.made_by(scope) if not call.callee.function]
        hands_on_ctx = any(CONTEXT in model.of(node, call).names for call in unseen for node in call.arguments)
        return hands_on_ctx or any(node.attr == "idempotency_key" for node in scope.find(ast.Attribute))

    hooks = [place for place in model.places if place.kind == "on_enter" and place.step]
    keyed = model.graph.leading_to(uses_key, (place.scope for place in hooks))
    exposed = {hook for hook in hooks if hook.scope not in keyed and hook.step and not hook.step.may_have("recovery")}
    writes = Api(*model.settings.writes)
    for site, call in model.calls({"on_enter"}, exposed.__contains__):
        is_atomic = site.place.step and site.place.step.may_have("atomic") and is_orm_write(call)
        if acts(model, call, writes) and not is_atomic and not _is_transactional(model, call):
            remedy = 'Pass it ctx.idempotency_key, or state the step\'s recovery="rerun" or "pause".'
            yield at_call(call, f"happens again if the worker dies in {site}. {remedy}")


def _is_transactional(model: Model, call: Call) -> bool:
    """Whether a call writes through `ctx.session`, or is given it to write through."""
    given = (call.receiver, *call.arguments)
    has_session = any(f"{CONTEXT}.session" in model.of(node, call).names for node in given)
    return has_session or joins_checkpoint(model, call)


@rule("ORC014", "warning", "Business data in context=, or a write to ctx.context")
def misused_context(model: Model) -> Hits:
    for call in model.calls_named("start", "astart", "start_many", "astart_many"):
        if call.callee not in STARTS:
            continue
        for name, node, scope in _context_keys(model, call):
            plain = re.sub(r"[^a-z]", "", name.lower())
            if not _IDENTITY.fullmatch(plain) and name not in model.settings.context_keys:
                remedy = "Make it a field of the flow, or list it in the context-keys setting."
                message = f"{name!r} looks like business data, and context= is for ids of who asked."
                yield Hit(node, scope, f"{message} {remedy}")
    for site in model.sites(IN_FLOW, deep=True):
        for change in changes(site.scope):
            is_alias = isinstance(change.changed, ast.Name) and not change.in_place
            if not is_alias and model.names.of(change.changed, site.scope) in _RUN_CONTEXT:
                message = f"ctx.context is fixed when the run starts, and {site} changes it."
                yield Hit(change.node, site.scope, f"{message} Keep the value in a field of the flow.")


def _context_keys(model: Model, call: Call) -> Iterator[tuple[str, ast.AST, Scope]]:
    for option in alternatives(argument(call.node, "context")):
        value = model.of(option, call)
        if value.scope and isinstance(value.node, ast.Dict):
            for key in filter(None, value.node.keys):
                if name := model.names.of(key, value.scope).text:
                    yield name, key, value.scope
        elif value.scope and isinstance(value.node, ast.Call) and "builtins.dict()" in value.names:
            yield from ((keyword.arg, keyword, value.scope) for keyword in value.node.keywords if keyword.arg)


@rule("ORC015", "warning", "State kept where the next worker will not see it")
def lost_state(model: Model) -> Hits:
    # A base class may assign to a field that only the flows built on it declare.
    flows_of = defaultdict(list)
    for flow in model.whole_flows:
        if not any(map(_allows_extra_fields, flow.lineage)):
            for cls in flow.lineage:
                flows_of[cls].append(flow.scope)

    def is_undeclared(change: Change, scope: Scope) -> bool:
        node = change.changed
        if not isinstance(node, ast.Attribute) or model.names.of(node, scope).function:
            return False
        owner = model.names.of(node.value, scope)
        if not owner.is_self or owner.cls not in model.flow_classes:
            return False
        if node.attr.startswith("_"):
            # `self._client.update(...)` may be any call at all.
            return not isinstance(change.node, ast.Call) or last_name(change.node.func) in {"append", "extend"}
        return any(not model.names.owner(cls, node.attr) for cls in flows_of[owner.cls])

    for site in model.sites(WORKING):
        for change in changes(site.scope):
            where = shared_state(model, change, site.scope)
            if where or is_undeclared(change, site.scope):
                kept = f"{spelling(change.changed)} is kept in {where or 'an attribute that is not a field'}"
                lost = f"so the next worker will not see what {site} put there"
                yield Hit(change.node, site.scope, f"{kept}, {lost}. Declare a field for it.")


def _allows_extra_fields(cls: Scope) -> bool:
    options = [*getattr(cls.node, "keywords", ()), *cls.find(ast.keyword)]
    given = [option.value for option in options if option.arg == "extra"]
    given += [value for mapping in cls.find(ast.Dict) for value in mapping.values]
    return any(isinstance(node, ast.Constant) and node.value == "allow" for node in given)


@rule("ORC017", "error", "A side effect in a guard, skip_if or cancel_if")
def effect_in_condition(model: Model) -> Hits:
    writes = Api(*model.settings.writes)
    remedy = "which may run any number of times. Move it to a step or an on_enter hook."
    for site in model.sites(CONDITIONS):
        for call in model.graph.made_by(site.scope):
            emits = f"{CONTEXT}.emit" in call.callee.names
            if emits or acts(model, call, writes) or joins_checkpoint(model, call) or is_orm_write(call):
                yield at_call(call, f"is a side effect in {site}, {remedy}")
        for change in changes(site.scope):
            owner = change.changed
            while isinstance(owner, ast.Attribute | ast.Subscript):
                owner = owner.value
            root = model.names.of(owner, site.scope)
            is_rebinding = owner is change.changed and not change.in_place
            is_hero = model.names.of(change.changed, site.scope) in _HERO
            is_run = is_hero or (root.is_self and root.cls in model.flow_classes)
            if shared_state(model, change, site.scope) or (is_run and not is_rebinding):
                yield Hit(change.node, site.scope, f"{spelling(change.changed)} is changed in {site}, {remedy}")
