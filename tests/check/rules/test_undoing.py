import pytest

LOOP = """
    class Trip(Flow):
        @step
        def plan(self, ctx): ...

        @plan.compensate
        def unplan(self, ctx): ...

        @step
        def book(self, ctx):
            {book}

        @book.compensate{choice}
        def release(self, ctx): ...

        @step({options})
        def check(self, ctx):
            {check}

        @step(branch=True)
        def retry(self, ctx):
            return ctx.goto(self.book)

        @on("change")
        def change(self, ctx):
            {change}
"""
LOOPS = [
    {"book": "return ctx.repeat()"},
    {"check": "return ctx.goto('book')"},
    {"check": "return ctx.goto('retry')", "book": "return ctx.done()"},
    {"options": "deadline=60, on_deadline='retry'"},
    {"change": "return ctx.goto(self.retry)"},
]
NO_LOOPS = [
    {},
    {"check": "return ctx.repeat()"},
    {"book": "return ctx.reattempt()"},
    {"book": "return ctx.finish()", "check": "return ctx.goto('book')"},
    {"change": "return ctx.goto(self.check)"},
]


def write(project, choice, parts):
    project.flow(LOOP.format(choice=choice, **{"book": "...", "check": "...", "change": "...", "options": ""} | parts))


@pytest.mark.parametrize("parts", LOOPS)
def test_a_compensated_step_in_a_loop_must_choose(project, parts):
    for choice in ("  # ORC025", "()  # ORC025", "(each_visit=True)", "(each_visit=False)"):
        write(project, choice, parts)
        project.expect_marked()


@pytest.mark.parametrize("parts", NO_LOOPS)
def test_a_step_that_is_visited_once_need_not(project, parts):
    write(project, "", parts)
    assert project.found() == []


def test_a_compensation_with_options_is_a_hook(project):
    project.flow("""
        import time
        class Trip(Flow):
            @step
            def book(self, ctx): ...

            @book.compensate(each_visit=True)
            def release(self, ctx):
                time.sleep(1)  # ORC001
    """)
    project.expect_marked()


def test_a_spawn_among_compensations_must_choose(project):
    project.flow("""
        class Room(Flow):
            @step
            def hold(self, ctx): ...

            @hold.compensate
            def release(self, ctx): ...

        class Floor(Flow):
            @step
            def rooms(self, ctx):
                return ctx.spawn([Room()], undo=True)

        class Quote(Flow):
            @step
            def ask(self, ctx): ...

        def rooms():
            return [Room() for _ in range(3)]

        class Trip(Flow):
            @step
            def named(self, ctx):
                return ctx.spawn({"quote": Quote(), "room": Room()}, until=1)  # ORC026

            @step
            def made(self, ctx):
                return ctx.spawn(rooms())  # ORC026

            @step
            def gathered(self, ctx):
                children = []
                children.append(Floor())
                return ctx.spawn(children)  # ORC026

            @step
            def kept(self, ctx):
                return ctx.spawn(rooms(), undo=False)

            @step
            def harmless(self, ctx):
                flows.start(Room())
                return ctx.spawn([Quote()])

        class Order(Flow):
            @step
            def reserve(self, ctx):
                return ctx.spawn([Quote()])

            @reserve.compensate
            def release(self, ctx): ...

            @step
            def ship(self, ctx):
                return ctx.spawn([app.signature("ship")])  # ORC026
    """)
    project.expect_marked()
