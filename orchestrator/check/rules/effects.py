"""Tells which calls wait, which act on the world, and what a function assigns to."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.check.calls import Call
from orchestrator.check.model import Model
from orchestrator.check.names import is_class_variable
from orchestrator.check.syntax import Scope, argument, last_name, spelling
from orchestrator.check.values import CLIENT_FACTORIES, CONTEXT, ORCHESTRATOR, Api, Pattern, Value

STARTS = Pattern(f"{ORCHESTRATOR}.{{,a}}{{start,start_many}}")
CONTROLS = Pattern(f"{ORCHESTRATOR}.{{,a}}{{pause,resume,skip,cancel,restart,wake,patch,erase}}")
SENDS = Pattern(f"{ORCHESTRATOR}.{{,a}}{{signal,publish}}")
ASKS = Pattern(f"{ORCHESTRATOR}.{{,a}}ask")

_HTTP = "{requests,httpx,aiohttp,urllib3}{,.Session(),.session(),.*Client(),.ClientSession(),.PoolManager()}"
_MAIL = "django.core.mail.{send_mail,send_mass_mail,mail_admins,mail_managers,Email*().send}"
_PROCESS = ("subprocess.{run,call,check_call,check_output,getoutput}", "os.system")
_NETWORK = Pattern(
    f"{_HTTP}.{{get,head,options,post,put,patch,delete,request,send,stream}}",
    "urllib.request.{urlopen,urlretrieve}",
    "socket.{create_connection,getaddrinfo,gethostbyname,socket().connect,socket().recv}",
    "smtplib.SMTP{,_SSL}{,().sendmail,().send_message}",
    "{select.select,builtins.input,subprocess.Popen().wait,subprocess.Popen().communicate}",
    _MAIL,
    *_PROCESS,
)
_SERVICES = Api("boto3", "stripe", "twilio", "sendgrid", "slack_sdk")
_WRITES = Pattern(
    f"{_HTTP}.{{post,put,patch,delete}}",
    "smtplib.*.{sendmail,send_message}",
    "os.{remove,unlink,rename,replace,mkdir,makedirs,rmdir}",
    "shutil.{copy*,move,rmtree}",
    "pathlib.Path().{unlink,touch,mkdir,rmdir,rename}",
    _MAIL,
)
_SQL_WRITES = Pattern("sqlalchemy{,.*}.{insert,update,delete}()*")
_WRITING_SQL = re.compile(r"\s*(insert|update|delete|merge|truncate)\b", re.IGNORECASE)
_ORM_WRITE = re.compile(r"\.objects\b.*\.a?(create|update|delete|get_or_create|update_or_create|bulk_\w+)\(\)$")
_ALWAYS_ACTS = {"apply_async", "send_task", "write_text", "write_bytes"}
_ACTS = re.compile(r"(send|notify|publish|post|enqueue|charge|refund|create|delete|save|delay|commit)(_\w+)?")
_TAKERS = {"pop", "popleft", "popitem", "setdefault"}
_MUTATORS = {
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "update",
    "remove",
    "discard",
    "clear",
    *_TAKERS,
}
_CONTAINERS = Pattern("builtins.{list,dict,set}()", "collections.{defaultdict,deque,Counter,OrderedDict}()")
_DISPLAYS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)


def uses(call: Call, api: Api) -> bool:
    """Whether a call asks something of an API. Building its client, a message or an error does not."""
    asked = call.callee.names[0].rpartition(".")[2] if call.callee.names else ""
    return call.callee in api and not asked[:1].isupper() and asked not in CLIENT_FACTORIES


def waits_on_io(call: Call) -> bool:
    is_local = call.method.startswith(("construct_", "generate_presigned_"))
    return call.callee in _NETWORK or (uses(call, _SERVICES) and not is_local)


def joins_checkpoint(model: Model, call: Call) -> bool:
    """Whether a call writes in the step's own transaction, which commits once."""
    if call.callee in STARTS or call.callee in SENDS:
        return True
    if f"{CONTEXT}.session" not in model.of(call.receiver, call).names:
        return False
    statement = model.of(argument(call.node, "statement", 0), call)
    if statement.scope and isinstance(statement.node, ast.Call):
        sql = model.names.of(argument(statement.node, "text", 0), statement.scope).text
        if statement in _SQL_WRITES or _WRITING_SQL.match(sql or ""):
            return True
    return call.method in {"add", "add_all", "delete", "merge"}


def is_orm_write(call: Call) -> bool:
    return call.method in {"save", "asave"} or bool(_ORM_WRITE.search(spelling(call.node)))


def acts(model: Model, call: Call, writes: Api) -> bool:
    """Whether a call changes something outside the run.

    A verb in the name counts only if the result is thrown away: `refund_allowed()` is a question.
    """
    if call.callee in _WRITES or call.callee in CONTROLS or call.method in _ALWAYS_ACTS or uses(call, writes):
        return True
    if call.callee in ASKS:
        return True
    if "builtins.open" in call.callee.names:
        return bool(set(model.of(argument(call.node, "mode", 1), call).text or "") & set("wax+"))
    if waits_on_io(call) and call.method.lower().startswith(("create", "put_", "delete", "send", "chat_post")):
        return True
    is_statement = isinstance(call.scope.consumer(call.node), ast.Expr)
    is_followed = call.callee.function and call.callee.function.source is call.scope.source
    return is_statement and not is_followed and bool(_ACTS.fullmatch(call.method))


@dataclass(frozen=True)
class Change:
    """An assignment, a `del`, or a call such as `append`."""

    node: ast.expr
    changed: ast.expr
    """The name or attribute that is rebound or, with `in_place`, whose value is altered."""
    in_place: bool


def changes(scope: Scope) -> Iterator[Change]:
    """What a function changes, apart from a cache that it fills on first use."""
    for node in scope.parents:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            # `when.add(days=1)` makes a new value, where `seen.add(key)` gives none.
            if node.func.attr not in _TAKERS and not isinstance(scope.consumer(node), ast.Expr | ast.Lambda):
                continue
            changed, in_place = node.func.value, True
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed, in_place = node, isinstance(node, ast.Subscript)
        else:
            continue
        while isinstance(changed, ast.Subscript):
            changed = changed.value
        if not _fills_cache(node, changed, scope):
            yield Change(node, changed, in_place)


def _fills_cache(node: ast.expr, changed: ast.expr, scope: Scope) -> bool:
    """`if client is None: client = connect()`: any worker can do that again."""
    made = scope.assigned(node)
    if made is None or isinstance(made, ast.Constant):
        return False
    tests = [around.test for around in scope.ancestors(node) if isinstance(around, ast.If)]
    for test in tests:
        match test:
            case (
                ast.Compare(left=asked, ops=[ast.Is()])
                | ast.Compare(ops=[ast.NotIn()], comparators=[asked])
                | ast.UnaryOp(op=ast.Not(), operand=asked)
            ) if spelling(asked) == spelling(changed) and not _is_public_attribute(changed):
                return True
    return False


def _is_public_attribute(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and not last_name(node).startswith("_")


def _is_container(value: Value) -> bool:
    return isinstance(value.node, _DISPLAYS) or value in _CONTAINERS


def shared_state(model: Model, change: Change, scope: Scope) -> str | None:
    """Where a change lands, if that is the memory of one process: "a global" or "the class"."""
    changed = change.changed
    if isinstance(changed, ast.Name):
        if not change.in_place:
            return "a global" if changed.id in scope.globals else None
        is_global = scope.home_of(changed.id) is scope.source.top
        return "a global" if is_global and _is_container(model.names.of(changed, scope)) else None
    if not isinstance(changed, ast.Attribute):
        return None
    owner = model.names.of(changed.value, scope)
    if not owner.definition or (change.in_place and not _is_container(model.names.of(changed, scope))):
        return None
    if not owner.is_instance:
        return "the class" if owner.cls else "a global"
    home = model.names.owner(owner.definition, changed.attr) if owner.is_self and change.in_place else None
    statement = home.parents[home.bindings[changed.attr][0]] if home else None
    return "the class" if isinstance(statement, ast.AnnAssign) and is_class_variable(statement) else None
