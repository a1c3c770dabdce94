import html
import io
import re

import pytest
from desk.celery import flows
from desk.flows import Batch, Checkout
from desk.models import Order
from django.contrib.admin.models import LogEntry
from django.core.management import call_command

from orchestrator.contrib.django.admin import RunAdmin
from orchestrator.testing import Harness

RUNS = "/admin/orchestrator/run/"


def listed(response):
    return re.findall(r'<th scope="row"><a href="[^"]*/run/([0-9a-f-]{36})/"', response.text)


def link(response, label):
    found = re.search(rf'href="([^"]*)">{label}<', response.text)
    return found and html.unescape(found[1])


def filled(response):
    """What the page's inputs hold."""
    inputs = re.findall(r'<input type="(?:hidden|text|password)" name="([^"]+)"(?: value="([^"]*)")?', response.text)
    return {name: html.unescape(value) for name, value in inputs}


def act(client, run, name, query="", **typed):
    address = f"{RUNS}{run.id}/{name}/{query}"
    return client.post(address, filled(client.get(address)) | typed, follow=True)


def confirm_many(client, name, runs):
    return client.post(f"{RUNS}selected/", {"action": name, "_selected_action": [run.id for run in runs]}, follow=True)


def operators(run):
    return [(entry.outcome, entry.by) for entry in flows.history(run.id) if entry.by]


def test_the_project_passes_its_checks_and_needs_no_migration():
    call_command("check")
    call_command("makemigrations", "orchestrator", check=True)
    call_command("dumpdata", "orchestrator", stdout=(dumped := io.StringIO()))
    assert dumped.getvalue() == "[]"


def test_runs_are_filtered_searched_and_paged(h, support, monkeypatch):
    order = Order.objects.create(pk=77)
    runs = [flows.start(Checkout(), hero=order), flows.start(Checkout(), key="77"), flows.start(Checkout())]
    first, second, third = [run.id for run in runs]
    flows.pause(second)

    def found(**query):
        return set(listed(support.get(RUNS, query)))

    assert found(status="paused") == found(q="77", status="paused") == {second}
    assert found(q="77") == {first, second}
    assert found(q=third.upper()) == {third}
    assert found(flow="Batch") == found(q="nothing") == set()
    assert support.get(RUNS, {"q": f"Checkout …{third[-8:]}"}).url == f"{RUNS}{third}/"
    assert [support.get(RUNS, bad).status_code for bad in ({"status": "x"}, {"q": "\0"}, {"before": "?"})] == [400] * 3
    assert support.get(f"{RUNS}nonsense/").status_code == 404

    monkeypatch.setattr(RunAdmin, "list_per_page", 1)
    newest = support.get(RUNS, {"q": "77"})
    older = support.get(link(newest, "Older"))
    assert listed(newest) + listed(older) == sorted([first, second], reverse=True)
    assert link(older, "Older") is None


def test_pages_mask_secrets_and_keep_text_as_text(h, support):
    run = flows.start(
        Checkout(amount=500, email="<i>postgresql://me:secret-word@host/db"),
        key="<i>secret-token",
        hero=("<i>", "secret-token"),
    )
    h.advance(3600)
    act(support, run, "cancel", reason="<i>secret-token")
    pages = [support.get(RUNS + rest) for rest in ("", f"{run.id}/", f"{run.id}/erase/")]
    for page in [*pages, confirm_many(support, "restart", [run])]:
        assert "&lt;i&gt;[redacted]" in page.text
        assert "secret-" not in page.text and "<i>" not in page.text
    assert not re.search(r"secret-|<i>|\[redacted]", support.get(f"{RUNS}{run.id}/patch/").text)
    assert "&lt;i&gt;[redacted]&lt;/i&gt; was declined" in pages[1].text


def test_each_action_is_confirmed_and_kept_under_the_users_name(h, support):
    run = flows.start(Checkout())
    assert "The run was paused." in act(support, run, "pause", reason="asked to").text
    act(support, run, "resume")
    act(support, run, "wake")
    h.drain()
    assert flows.get(run.id).step == "approve"
    assert "ok: Field required" in act(support, run, "signal", "?signal=approval", payload="{}").text
    assert "must be JSON" in act(support, run, "signal", "?signal=approval", payload="{").text
    act(support, run, "signal", "?signal=approval", payload='{"ok": true}')
    h.drain()
    assert flows.result(run.id)["approved"] is True
    assert operators(run) == [(word, "support") for word in ("paused", "resumed", "woken", "received")]

    other = flows.start(Checkout())
    act(support, other, "skip")
    act(support, other, "cancel", force="on")
    page = act(support, other, "restart", step="charge")
    assert operators(other) == [(word, "support") for word in ("skipped", "forced", "restarted")]
    assert page.redirect_chain[-1][0] == f"{RUNS}{flows.runs(status='ready')[0].id}/"
    assert link(page, f"…{other.id[-8:]}") == f"{RUNS}{other.id}/"
    assert "This field is required" in act(support, other, "restart", step="charge").text


def test_a_stale_or_foreign_form_changes_nothing(h, support):
    run, other = flows.start(Checkout()), flows.start(Checkout())
    form = filled(support.get(f"{RUNS}{run.id}/skip/"))
    assert support.post(f"{RUNS}{other.id}/skip/", form).status_code == 400
    h.advance(3600)
    assert "has moved on to approve" in support.post(f"{RUNS}{run.id}/skip/", form, follow=True).text
    assert operators(run) == operators(other) == []


def test_a_patch_changes_only_what_was_edited_and_never_writes_a_mask(h, support):
    run = flows.start(Checkout())
    form = filled(support.get(f"{RUNS}{run.id}/patch/"))
    assert [form[f"field.{name}"] for name in ("email", "token", "card", "receipt")] == ["old@example.com", "", "", ""]
    refusals = {
        "No field was changed": {},
        "holds the mask": {"field.card": '{"number": "[redacted]"}'},
        "would not be valid": {"field.amount": '"many"', "field.token": "secret-typed"},
        "card.number": {"field.card": '{"number": ["secret-typed"]}'},
    }
    for message, typed in refusals.items():
        page = act(support, run, "patch", **typed)
        assert message in page.text and "secret-" not in page.text
    act(support, run, "patch", **{"field.email": "new@example.com", "field.token": "secret-new"})
    assert flows.get(run.id).state == run.state | {"email": "new@example.com", "token": "secret-new"}
    stale = support.post(f"{RUNS}{run.id}/patch/", form | {"field.amount": "6"}, follow=True)
    assert "by support in the meantime" in stale.text
    assert operators(run) == [("patched", "support")]


def test_a_selection_leaves_out_what_does_not_fit_and_reports_refusals(h, support):
    first, second, third = runs = [flows.start(Checkout()) for _ in range(3)]
    flows.pause(third.id)
    page = confirm_many(support, "pause", runs)
    assert set(listed(page)) == {first.id, second.id} and "leaves out 1 selected run" in page.text
    flows.cancel(second.id, force=True, by="another")
    assert "Paused 1 run. Refused 1 run" in support.post(f"{RUNS}selected/", filled(page)).text
    assert operators(first) == [("paused", "support")]
    assert "No selected run can be woken" in confirm_many(support, "wake", runs).text
    support.post(f"{RUNS}selected/", filled(confirm_many(support, "erase", runs)))
    assert {run.id for run in flows.runs()} == {first.id, third.id}


def test_children_are_paged_and_erased_with_their_parent(h, support, staff, monkeypatch):
    monkeypatch.setattr("orchestrator.contrib.django.admin.run_page.CHILDREN", 2)
    parent = flows.start(Batch(size=3))
    h.drain()
    page = support.get(f"{RUNS}{parent.id}/")
    assert listed(support.get(link(page, "Children").removesuffix("#children"))) == listed(page)
    children = listed(page) + listed(support.get(link(page, "Next")))
    assert sorted(children) == sorted(run.id for run in flows.runs(parent=parent.id))
    assert f"{RUNS}{parent.id}/" in support.get(f"{RUNS}{children[0]}/").text
    assert "Cannot erase" in act(staff("view", "erase"), parent, "erase", force="on").text
    assert "This erases 4 runs" in act(support, parent, "erase").text
    assert "Erased 4 runs" in act(support, parent, "erase", force="on").text
    assert flows.runs() == []
    assert [(entry.user.username, entry.object_id) for entry in LogEntry.objects.all()] == [("support", parent.id)]


def test_each_permission_allows_only_its_own_actions(h, staff, client):
    run = flows.start(Checkout())
    flows.cancel(run.id, force=True)
    assert client.get(RUNS).status_code == 302
    assert staff("operate", "patch", "erase").get(f"{RUNS}{run.id}/").status_code == 403
    for permission, own in {"view": None, "operate": "restart", "patch": "patch", "erase": "erase"}.items():
        user = staff("view", permission)
        page = user.get(f"{RUNS}{run.id}/")
        assert re.findall(rf'href="{RUNS}{run.id}/(\w+)/"', page.text) == ([own] if own else [])
        for name in ("restart", "patch", "erase"):
            assert user.get(f"{RUNS}{run.id}/{name}/").status_code == (200 if name == own else 403)
            assert user.post(f"{RUNS}{run.id}/{name}/").status_code == (400 if name == own else 403)
        assert confirm_many(user, "erase", [run]).status_code == (200 if own == "erase" else 403)
    careful = staff("view", "erase", name="careful", enforce_csrf_checks=True)
    assert act(careful, run, "erase", csrfmiddlewaretoken="").status_code == 403
    assert "Erased 1 run" in act(careful, run, "erase").text


def test_a_heros_page_lists_its_runs_and_is_saved_and_deleted_without_them(h, support, staff):
    order = Order.objects.create()
    run = flows.start(Checkout(), hero=order)
    flows.start(Checkout(), hero=Order.objects.create())
    address = f"/admin/desk/order/{order.pk}/"
    assert listed(support.get(f"{address}change/")) == [run.id]
    assert f"{address}change/" in support.get(f"{RUNS}{run.id}/").text
    assert run.id not in staff("change_order").get(f"{address}change/").text
    assert listed(support.post(f"{address}change/", {"note": ""})) == [run.id]
    assert staff("view", "add_order").get("/admin/desk/order/add/").status_code == 200
    support.post(f"{address}change/", {"note": "edited"})
    assert Order.objects.get(pk=order.pk).note == "edited"
    support.post(f"{address}delete/", {"post": "yes"})
    assert not Order.objects.filter(pk=order.pk).exists()
    assert flows.get(run.id).status == "ready"


def test_is_visible_keeps_a_user_to_one_tenant(h, staff):
    order, acme = Order.objects.create(), staff("view", "operate", "view_order", name="acme")
    own, other = [
        flows.start(Checkout(), hero=order, on_duplicate="allow", context={"tenant": each}) for each in ("acme", "b")
    ]
    runs = "/tenants/orchestrator/run/"
    assert listed(acme.get(runs)) == listed(acme.get(f"/tenants/desk/order/{order.pk}/change/")) == [own.id]
    assert listed(acme.post(f"{runs}selected/", {"action": "pause", "_selected_action": [own.id, other.id]})) == [
        own.id
    ]
    assert acme.get(f"{runs}{other.id}/").status_code == acme.post(f"{runs}{other.id}/pause/").status_code == 404
    assert acme.get("/tenant-flows/").status_code == 403


@pytest.mark.usefixtures("db")
def test_it_works_in_a_projects_own_test_case(support):
    with Harness(flows):
        run = flows.start(Checkout())
        act(support, run, "pause")
        assert flows.get(run.id).status == "paused"
