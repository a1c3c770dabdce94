from tests.console import shop
from tests.console.reader import Reader, dialog, hidden, link, steps, words

ONE, TWO = "tasks: [{type: core/pass, label: one}]", "tasks: [{type: core/pass, label: two}]"


def revision(page):
    return hidden(page[page.index('aria-label="Editor"') :].partition("</form>")[0])["revision"]


def save(console, text, page=None, path="/pipelines/p", **fields):
    """Post the editor as it is now, or as it was on an older `page`."""
    form = {"action": "save", "text": text, "revision": revision(page or console.read(path)), "trigger": "manual"}
    return console.post(path, data=form | fields)


def test_an_earlier_version_can_be_read_and_brought_back(console, flows):
    flows.pipelines.save("p", ONE)
    page = console.read(link(save(console, TWO).text, "Version 1"))
    assert "label: one" in page and "earlier version" in page and "Run version" not in page
    save(console, ONE, path="/pipelines/p?version=1")
    assert (flows.pipelines.get("p").version, flows.pipelines.get("p").text) == (3, ONE)


def test_a_trigger_is_set_and_removed_without_a_new_version(console, flows):
    flows.pipelines.save("p", f"{ONE}\n")
    save(console, f"{ONE}\r\n", trigger="every", schedule="15m")
    assert "every 15m in 15m" in words(console.read("/pipelines"))
    save(console, f"{ONE}\r\n", schedule="15m")
    saved = flows.pipelines.get("p")
    assert (saved.version, saved.trigger, saved.active) == (1, "manual", True)


def test_a_wrong_schedule_saves_nothing_and_keeps_the_text(console, flows):
    flows.pipelines.save("p", ONE)
    reply = save(console, TWO, trigger="cron", schedule="at nine")
    assert reply.status_code == 422 and "schedule is wrong" in reply.text and "label: two" in reply.text
    assert flows.pipelines.get("p").text == ONE


def test_nobodys_save_is_overwritten_unawares(console, flows):
    flows.pipelines.save("p", ONE)
    page = console.read("/pipelines/p")
    flows.pipelines.save("p", TWO)
    reply = save(console, ONE + " # mine", page)
    assert reply.status_code == 409 and f"-{TWO} +{ONE} # mine" in words(reply.text)
    assert save(console, ONE, path="/new-pipeline", id="p").status_code == 409
    assert flows.pipelines.get("p").text == TWO


def test_an_old_editor_does_not_switch_a_pipeline_back_on(console, flows):
    flows.pipelines.save("p", ONE, every="15m")
    page = console.read("/pipelines/p")
    flows.pipelines.save("p", active=False)
    reply = save(console, TWO, page)
    assert reply.status_code == 409 and "Trigger every manual" in words(reply.text)
    assert (save(console, TWO, reply.text).status_code, flows.pipelines.get("p").active) == (200, False)


def test_the_text_outlives_its_pipelines_deletion(console, flows):
    flows.pipelines.save("p", ONE)
    page = console.read("/pipelines/p")
    flows.pipelines.delete("p")
    reply = save(console, TWO, page)
    assert reply.status_code == 409 and "was deleted" in reply.text and "label: two" in reply.text


def test_a_deleted_pipelines_job_can_still_be_read(console, flows, harness):
    flows.pipelines.save("p", ONE)
    job = flows.pipelines.start("p")
    assert "Delete pipeline" not in console.read("/pipelines/p")
    harness.drain()
    console.post("/pipelines/p", data=hidden(dialog(console.read("/pipelines/p"), "delete")))
    assert "This job cannot be restarted" in console.read(f"/runs/{job.id}")


def test_a_warning_is_shown_at_its_line_and_stops_no_save(console, flows):
    text = "inputs: [{name: name}]\ntasks: [{type: io/print, text: '${nmae}'}]"
    page = console.post("/new-pipeline", data={"action": "check", "text": text}).text
    assert "1 warning to look at Line 2" in words(page) and "No faults" not in page
    assert "1 warning" in save(console, text, path="/new-pipeline", id="p").text


def test_no_credential_reaches_a_read_only_page_and_no_secret_input_any(console, flows):
    text = "inputs: [{name: pin, type: integer, secret: true}]\ntasks: [{type: core/var, value: {apiKey: hunter2}}]"
    flows.pipelines.save("p", text, description="password=hunter2")
    with Reader(flows, read_only=True) as looking:
        assert "hunter2" not in looking.read("/pipelines/p") + looking.read("/pipelines")
    reply = console.post("/pipelines/p", data={"action": "run", "version": 0, "secret.pin": "90817263"})
    assert 'type="password"' in reply.text and "90817263" not in reply.text
    assert (
        "90817263"
        not in console.post("/pipelines/p", data={"action": "run", "version": 1, "secret.pin": "90817263"}).text
    )
    assert flows.runs()[0].state["inputs"] == {"pin": 90817263}


def test_checking_saves_nothing_and_the_example_has_no_fault(console, flows):
    example = console.read("/new-pipeline").split("<textarea")[1].split(">", 1)[1].split("</textarea")[0]
    assert "No faults" in console.post("/new-pipeline", data={"action": "check", "text": example}).text
    assert flows.pipelines.list() == []


def test_the_editor_gives_back_exactly_what_was_saved(console, flows):
    flows.pipelines.save("p", "tasks: [{type: core/var, value: 'amqp://shop:hunter2@mq/'}]")
    assert "shop:hunter2@mq" in console.read("/pipelines/p")


def test_the_run_form_names_a_wrong_input_and_starts_the_version_on_screen(console, flows, harness):
    flows.pipelines.save("p", shop.PIPELINE)
    form = {"action": "run", "version": 1, "field.day": "Monday", "field.notify": "true", "field.shops": ""}
    reply = console.post("/pipelines/p", data=form | {"field.shops": "berlin"})
    assert reply.status_code == 422 and "Input 'shops'" in words(reply.text) and 'value="Monday"' in reply.text
    job = console.post("/pipelines/p", data=form).url.path
    harness.drain()
    assert set(steps(console.read(job)).values()) == {"done"}
    assert flows.result(job.rpartition("/")[2]) == {"shops": ["BERLIN", "SEOUL"]}
    flows.pipelines.save("p", ONE)
    assert console.post("/pipelines/p", data=form).status_code == 409
