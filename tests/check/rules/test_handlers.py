def test_a_handler_is_flow_code_for_the_other_rules(project):
    project.flow("""
        import time, uuid, openai, requests
        from orchestrator.authoring.steps import on as hears
        SEEN = []
        PAID = Event("paid", key=lambda flow: uuid.uuid4().hex)  # ORC019
        LOST = Event("lost", key=lambda flow: requests.get(flow.url).text)  # ORC001

        class Listening:
            @hears("note")
            def note(this, c):
                SEEN.append(1)  # ORC015
                c.session.commit()  # ORC021

        class Dunning(Listening, Flow[str]):
            @step
            def charge(self, ctx):
                return ctx.goto(self.paid)  # ORC009

            @on(PAID, LOST)
            def paid(self, ctx):
                time.sleep(1)  # ORC001
                openai.responses.create()  # ORC002
                self.charge(ctx)  # ORC003 ORC020
                self.undeclared = 1  # ORC015
                ctx.finish("paid")  # ORC020
                return ctx.goto("chrage")  # ORC009

            @on("ask", timeout=30)
            def answer(self, ctx):
                ctx.reply(openai.responses.create())

            @on("again")
            def answer(self, ctx): ...  # ORC013

        class Later(Dunning):
            @on("charge")
            def charge(self, ctx): ...  # ORC013

        flows.register(Dunning)
    """)
    project.expect_marked()


def test_an_alias_of_a_typed_flow_is_a_flow(project):
    project.flow("""
        Base = Flow[int]
        class Count(Base):
            @step
            def one(self, ctx):
                return ctx.goto("two")  # ORC009
    """)
    project.expect_marked()


def test_asking_watching_and_the_async_twins(project):
    project.flow("""
        class Caller(Flow):
            @step
            async def call(self, ctx):
                flows.ask("id", "card", timeout=5)  # ORC001
                await flows.aask("id", "card", timeout=5)  # ORC001
                await flows.aresult("id")  # ORC001
                list(flows.watch("id"))  # ORC001
                async for update in flows.awatch("id"):  # ORC001
                    ctx.emit(update.value)
                list(flows.watch("id", timeout=0))
                await flows.aresult("id", timeout=0)
                await flows.aget("id")

            @call.guard
            async def check(self, ctx):
                ctx.emit("checking")  # ORC017
                await flows.asignal("id", "go")  # ORC017
                flows.wake("id")  # ORC017

        @flows.listen
        def mend(event):
            flows.patch(event.run_id, {})  # ORC010

        def view():
            return flows.ask("id", "card", timeout=5)
    """)
    project.expect_marked()


def test_a_handler_passes_no_approval(project):
    project.configure('needs-approval = ["bank.pay"]')
    project.flow("""
        import bank
        class Payout(Flow):
            @step(wait_for="approved", deadline=60)
            def review(self, ctx): ...

            @step
            def pay(self, ctx):
                bank.pay()

            @step
            def tip(self, ctx):
                bank.pay()  # ORC008

            @on("hurry")
            def hurry(self, ctx):
                bank.pay()  # ORC008
                return ctx.goto(self.tip)
    """)
    project.expect_marked()


def test_results_that_a_handler_may_not_return(project):
    project.flow("""
        def fan_out(ctx):
            return ctx.spawn([])  # ORC022

        def settle(ctx, poll):
            return ctx.repeat() if poll else ctx.finish()

        class Order(Flow):
            @step
            def ship(self, ctx): ...

            @on("a")
            def a(self, ctx):
                if ctx.signal.payload:
                    return ctx.stay(5)  # ORC022
                return ctx.done()  # ORC022

            @on("b")
            def b(self, ctx):
                return fan_out(ctx) or settle(ctx, False) or ctx.pause() or ctx.cancel() or ctx.fail()
    """)
    project.expect_marked()


def test_a_name_has_one_taker(project):
    project.flow("""
        CARD = Signal("card")
        STOPS = ["stop", Event("paid")]

        class Base(Flow):
            @on("old")
            def hear(self, ctx): ...

        class Order(Base):
            @step(wait_for=["card", Event(name="paid"), "old"], deadline=60)
            def wait(self, ctx): ...

            @on("new")
            def hear(self, ctx): ...

            @on(CARD)  # ORC023
            def card(self, ctx): ...

            @on(*STOPS)  # ORC023
            def stop(self, ctx): ...

            @on("new")  # ORC023
            def second(self, ctx): ...
    """)
    project.expect_marked()


def test_a_reply_needs_a_message(project):
    project.flow("""
        def answer(ctx):
            if ctx.signal is None:
                return
            ctx.reply("ok")

        class Review(Flow):
            @step(wait_for="verdict", deadline=60)
            def review(self, ctx):
                ctx.reply(ctx.received("verdict"))

            @review.guard
            def early(self, ctx):
                ctx.reply("seen")

            @review.on_exit
            def left(self, ctx):
                ctx.reply("left")  # ORC024

            @step
            def file(self, ctx):
                ctx.received("verdict")  # ORC024
                answer(ctx)
    """)
    project.expect_marked()
