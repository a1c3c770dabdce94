"""Random canvases. A shape is plain JSON, so that a task can be given the one to replace itself with."""

import itertools
import random
import warnings

from celery import chain, chord, group


class Shapes:
    """It leaves out what Celery gets wrong, which docs/reference/canvas.md lists; each place says which."""

    def __init__(self, seed, failures=True):
        self._random, self._numbers = random.Random(seed), itertools.count()
        self._failing = self._random.choice([0, 0.1, 0.3]) if failures else 0
        self._headers = 0  # how many groups are around the shape that is being made

    def _chance(self, share):
        return self._random.random() < share

    def _label(self, letter):
        return f"{letter}{next(self._numbers)}"

    def any(self, depth=3, without=()):
        kinds = [kind for kind in ("task", "chain", "chain", "group", "chord", "chord") if kind not in without]
        kind = self._random.choice(kinds) if depth else "task"
        return {"kind": kind, **getattr(self, f"_{kind}")(depth - 1)}

    def _errbacks(self, share):
        return [[self._random.choice(["hear", "hear_id"]), self._label("e")]] if self._chance(share) else []

    def _task(self, depth):
        shape = {"label": self._label("t"), "immutable": self._chance(0.2), "errbacks": self._errbacks(0.25)}
        # A chord never hears that the header of one of its members has failed.
        if self._chance(self._failing) and self._headers < 2:
            shape["does"] = "fail"
        elif self._chance(0.08):
            shape["does"] = "retry"
        elif self._chance(0.06):
            shape["does"] = self._random.choice(["map", "starmap"])
        elif self._chance(0.15):
            shape["replacement"] = self.any(max(min(depth, 1), self._random.choice([0, 1])))
        if self._chance(0.15):
            shape["link"] = self.any(self._random.choice([0, 0, 1]))
        return shape

    def _chain(self, depth):
        steps = []
        for _ in range(self._random.randint(2, 4)):
            # After a chord whose body is a group, Celery runs a chord once for each member of that group.
            after_group = steps and steps[-1]["kind"] != "group" and _ends_in_group(steps[-1])
            after_group = after_group or (len(steps) > 1 and all(map(_ends_in_group, steps[-2:])))
            steps.append(self.any(0 if after_group else self._random.randint(0, depth)))
        return {"steps": steps, "piped": self._chance(0.5), "errbacks": self._errbacks(0.3)}

    def _members(self, depth):
        # Celery reverses a group that stands directly in another.
        self._headers += 1
        count = self._random.randint(2, 3)
        members = [self.any(self._random.randint(0, depth), without=["group"]) for _ in range(count)]
        self._headers -= 1
        return members

    def _group(self, depth):
        return {"members": self._members(depth), "errbacks": self._errbacks(0.2)}

    def _chord(self, depth):
        body = self.any(self._random.randint(0, depth))
        return {"members": self._members(depth), "body": body, "errbacks": self._errbacks(0.3)}


def _ends_in_group(shape):
    if shape["kind"] in ("task", "group"):
        return shape["kind"] == "group"
    return _ends_in_group(shape["body"] if shape["kind"] == "chord" else shape["steps"][-1])


def has_long_body(shape):
    """Whether a header may be followed by more than one task. Celery then loses the body's errbacks if it fails."""
    parts = [*shape.get("steps", ()), *shape.get("members", ())]
    parts += [shape[name] for name in ("body", "link", "replacement") if name in shape]
    if "body" in shape and shape["body"]["kind"] != "task":
        return True
    if any(_has_header(step) for step in shape.get("steps", ())[:-1]):
        return True
    return any(map(has_long_body, parts))


def _has_header(shape):
    inner = [*shape.get("steps", ()), *filter(None, [shape.get("replacement")])]
    return shape["kind"] in ("group", "chord") or any(map(_has_header, inner))


def build(app, shape, case):
    kind = shape["kind"]
    if kind == "task":
        canvas = _task(app, shape, case)
    elif kind == "chain":
        steps = [build(app, step, case) for step in shape["steps"]]
        canvas = chain(*steps)
        if shape["piped"]:
            canvas = steps[0]
            for step in steps[1:]:
                canvas |= step
    else:
        members = [build(app, member, case) for member in shape["members"]]
        canvas = (
            group(members, app=app) if kind == "group" else chord(members, build(app, shape["body"], case), app=app)
        )
    with warnings.catch_warnings(action="ignore"):  # of a setting that is to change its default
        for name, label in shape["errbacks"]:
            canvas.link_error(app.tasks[name].s(case=case, label=label))
    return canvas


def _task(app, shape, case):
    does = shape.get("does")
    if does in ("map", "starmap"):
        items = [[case, shape["label"], number] for number in range(2)]
        canvas = (
            app.tasks["each"].map([[item] for item in items])
            if does == "map"
            else app.tasks["each"].starmap([[[item]] for item in items])
        )
    else:
        options = {"case": case, "label": shape["label"], "does": does, "replacement": shape.get("replacement")}
        canvas = app.tasks["work"].signature(kwargs=options, immutable=shape["immutable"])
    if "link" in shape:
        canvas.link(build(app, shape["link"], case))
    return canvas


def sketch(shape):
    """A shape on one line, for a failing test."""
    if shape["kind"] == "task":
        text = shape["label"] + (f"!{shape['does']}" if "does" in shape else "")
        text += "".join(f".{name}({sketch(shape[name])})" for name in ("replacement", "link") if name in shape)
    elif shape["kind"] == "chain":
        text = f"({' | '.join(map(sketch, shape['steps']))})"
        text = text if shape["piped"] else "chain" + text
    else:
        text = f"{shape['kind']}([{', '.join(map(sketch, shape['members']))}]"
        text += f", {sketch(shape['body'])})" if "body" in shape else ")"
    return text + "".join(f".on_error({label})" for _, label in shape["errbacks"])
