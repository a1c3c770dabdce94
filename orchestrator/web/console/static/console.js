// Every page works without this script. It adds refreshing in place, keeps what was typed, and a few comforts.
"use strict";

const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// Refreshing. The page is fetched again and only what differs is changed, so focus and scrolling stay.

// A form in use belongs to its user, and stays bound to the run as it was when they began.
const inUse = (node) =>
  node instanceof Element &&
  node.matches("[data-keep]") &&
  (node.matches("[data-edited], dialog[open]") || node.contains(document.activeElement));
const kept = (node) => (node instanceof Element ? [node, ...$$("[data-keep]", node)].filter(inUse) : []);
const alike = (a, b) => a.nodeName === b.nodeName && a.getAttribute?.("id") === b.getAttribute?.("id");

function patch(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old === followed?.box) return;
  if (inUse(old)) return old.removeAttribute("data-stale");
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const spare = [...old.childNodes];
  const pairs = [...fresh.childNodes].map((child) => {
    const place = spare.findIndex((candidate) => alike(candidate, child));
    return [place < 0 ? null : spare.splice(place, 1)[0], child];
  });
  for (const node of spare) {
    if (kept(node).length) kept(node).forEach((form) => form.setAttribute("data-stale", ""));
    else node.remove();
  }
  // Moving an element would drop its focus, so what is in place stays, and so does the focused one.
  let previous = null;
  for (const [match, child] of pairs) {
    const node = match ?? child;
    let next = previous ? previous.nextSibling : old.firstChild;
    while (spare.includes(next)) next = next.nextSibling;
    if (node !== next && !node.contains(document.activeElement)) old.insertBefore(node, next);
    if (match) patch(match, child);
    previous = node;
  }
}

// Rows must not move under a choice that is being made.
const choosing = () => document.querySelector("[name=run]:checked");

async function refresh() {
  const main = document.querySelector("main");
  const light = document.querySelector("#live");
  const began = performance.now();
  if (light && !document.hidden && !choosing()) {
    try {
      const reply = await fetch(main.dataset.source, { signal: AbortSignal.timeout(30000) });
      const page = parse(await reply.text());
      const fresh = page.querySelector("main[data-source]");
      if (fresh && !choosing()) {
        patch(main, fresh);
        document.title = page.title;
        follow();
      }
      if (fresh) light.textContent = "Live";
      else light.textContent = reply.redirected || reply.status === 401 ? "Signed out" : "Not updating";
    } catch {
      light.textContent = "Offline";
    }
    light.classList.toggle("down", light.textContent !== "Live");
  }
  // A slow server is asked less often.
  setTimeout(refresh, Math.max(interval(), Math.min(5 * (performance.now() - began), 30000)));
}

const interval = () => (document.querySelector("main").dataset.every ?? 5) * 1000;
setTimeout(refresh, interval());

// The stream. While events fill its box, a refresh leaves that alone. Otherwise a refresh brings the box and its cursor.

let followed = null;

function follow() {
  const box = document.querySelector("#emitted[data-events]");
  if (box === followed?.box) return;
  unfollow();
  if (!box || document.hidden) return;
  const source = new EventSource(box.dataset.events);
  followed = { box, source };
  source.addEventListener("emit", ({ data }) => showItem(box, JSON.parse(data, withEveryDigit)));
  source.addEventListener("retry", ({ data }) => {
    for (let left = JSON.parse(data).value.void; left > 0 && box.lastChild; left--) box.lastChild.remove();
  });
  source.addEventListener("ended", unfollow);
  source.addEventListener("error", unfollow);
}

function unfollow() {
  followed?.source.close();
  followed = null;
}

const withEveryDigit = (_, value, context) =>
  typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;

function showItem(box, { step, value }) {
  const item = document.createElement("span");
  const text = typeof value === "string" ? value : JSON.stringify(value);
  item.textContent = text.length > box.dataset.longest ? `${text.slice(0, box.dataset.longest)}…` : text;
  item.dataset.from = step;
  item.classList.toggle("value", typeof value !== "string");
  item.classList.toggle("first", box.lastChild?.dataset.from !== step);
  box.append(item);
  if (box.childNodes.length > box.dataset.most) box.firstChild.remove();
}

// A browser keeps only a few connections to one server, so a tab that is not looked at gives its own up.
document.addEventListener("visibilitychange", () => document.hidden && unfollow());
follow();

// Drafts. A browser would put old text back beside fresh hidden fields, and old ticks on other rows. So forms turn that
// off, and this tab's storage keeps each form's fields by name, with the hidden ones that say what they were typed for.

const PREFIX = "orchestrator-draft ";
const draftKey = (form) => `${PREFIX}${location.pathname} ${form.dataset.draft}`;
const draftFields = (form) => $$("input[name]:not([type=password]), textarea[name], select[name]", form);
const isTick = (field) => field.type === "checkbox" || field.type === "radio";

function saveDraft(form) {
  const fields = draftFields(form).filter((field) => !isTick(field) || field.checked);
  try {
    sessionStorage.setItem(draftKey(form), JSON.stringify(fields.map((field) => [field.name, field.value])));
  } catch {
    // The storage is full or turned off. The form itself still holds the text.
  }
}

function dropDraft(form) {
  try {
    sessionStorage.removeItem(draftKey(form));
  } catch {
    // The storage is turned off.
  }
}

function restoreDraft(form) {
  const saved = sessionStorage.getItem(draftKey(form));
  if (saved === null) return;
  const values = new URLSearchParams(JSON.parse(saved));
  for (const field of draftFields(form)) {
    if (isTick(field)) field.checked = values.getAll(field.name).includes(field.value);
    else if (values.has(field.name)) field.value = values.get(field.name);
  }
  form.setAttribute("data-edited", "");
  form.setAttribute("data-restored", "");
  form.closest("details")?.setAttribute("open", "");
  $$(".editor textarea", form).forEach(numberLines);
}

document.addEventListener("input", ({ target }) => {
  target.closest("[data-keep], [data-guard]")?.setAttribute("data-edited", "");
  if (target.matches("[data-all]")) $$("[name=run]").forEach((box) => (box.checked = target.checked));
  if (target.matches(".editor textarea")) numberLines(target);
  if (target.form?.matches("[data-draft]")) saveDraft(target.form);
});

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-discard]")) return;
  dropDraft(target.form);
  target.form.removeAttribute("data-edited");
  location.reload();
});

// Sending. A form is posted from here, so that a failure leaves it on screen and a reload never posts it again.

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.matches("[data-sign-out]")) {
    for (const key of Object.keys(sessionStorage)) if (key.startsWith(PREFIX)) sessionStorage.removeItem(key);
  }
  if (form.getAttribute("method") !== "post" || form.matches("[data-plain]")) return;
  event.preventDefault();
  if (!form.matches("[data-sent]")) send(form, event.submitter);
});

async function send(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  form.setAttribute("data-sent", "");
  form.querySelector(".unsent")?.remove();
  let reply, page;
  try {
    // Not `form.action`, which is the field of that name.
    reply = await fetch(form.getAttribute("action"), { method: "POST", body, headers: { Accept: "text/html" } });
    page = parse(await reply.text());
  } catch {
    return showFailure(form, document.querySelector("#no-answer").content);
  }
  const refusal = page.querySelector("#refusal");
  if (refusal) return showFailure(form, refusal);
  // A proxy's error, or the sign-in page of the application that the console is mounted in.
  if (!page.querySelector("#no-answer")) return showFailure(form, document.querySelector("#no-answer").content);
  if (reply.redirected) {
    dropDraft(form);
    return location.assign(reply.url);
  }
  document.title = page.title;
  document.body.replaceWith(page.body);
  follow();
  document.querySelector("main").focus({ preventScroll: true });
  scrollTo(0, 0);
  $$("[data-guard]:not([data-edited])").forEach(restoreDraft);
}

function showFailure(form, content) {
  const notice = document.createElement("div");
  notice.className = "notice failed stack tight unsent";
  notice.setAttribute("role", "alert");
  notice.append(...content.cloneNode(true).childNodes);
  (form.querySelector(":scope > .body") ?? form).prepend(notice);
  notice.scrollIntoView({ block: "nearest" });
  form.removeAttribute("data-sent");
  form.closest("[data-keep]")?.setAttribute("data-edited", "");
}

// A page that the browser kept for Back would show a run as it no longer is.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

document.addEventListener("formdata", ({ target, formData }) => {
  if (target.method === "get") for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

// Dialogs. Without this script they open as popovers, which leave the page behind them in reach.

document.addEventListener("click", (event) => {
  const dialog = event.target.closest("button")?.popoverTargetElement;
  if (!dialog) return;
  event.preventDefault();
  if (dialog.open) dialog.close();
  else dialog.showModal();
});

// A dialog that is closed forgets its text, and follows the run again.
document.addEventListener(
  "close",
  ({ target }) => {
    target.removeAttribute("data-edited");
    target.querySelector(".unsent")?.remove();
    $$("form", target).forEach((form) => form.reset());
  },
  true,
);

function keepTabIn(dialog, event) {
  const stops = $$("a[href], button, input, select, textarea", dialog).filter((stop) => stop.checkVisibility());
  const [edge, next] = event.shiftKey ? [stops[0], stops.at(-1)] : [stops.at(-1), stops[0]];
  if (document.activeElement !== edge) return;
  event.preventDefault();
  next.focus();
}

document.addEventListener("keydown", (event) => {
  const typing = event.target.closest("input, textarea, select");
  const dialog = document.querySelector("dialog[open]");
  if (event.key === "Tab" && dialog) keepTabIn(dialog, event);
  if (event.key === "/" && !typing && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    document.querySelector("#search")?.focus();
  }
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.target.matches("textarea")) {
    // By the first button, as Enter does in a one-line field: the button's value says what to do.
    const button = event.target.form.querySelector("button:not([type=button])");
    if (button) event.target.form.requestSubmit(button);
  }
});

// The pipeline editor.

addEventListener("beforeunload", (event) => {
  const isEdited = document.querySelector("[data-guard][data-edited]");
  if (isEdited && !document.querySelector("[data-sent]")) event.preventDefault();
});

function numberLines(area) {
  const gutter = area.previousElementSibling;
  const count = area.value.split("\n").length;
  while (gutter.children.length < count) gutter.append(document.createElement("li"));
  while (gutter.children.length > count) gutter.lastElementChild.remove();
  area.rows = Math.max(count + 1, 18);
}

document.addEventListener("click", (event) => {
  const line = event.target.closest("[data-line]")?.dataset.line;
  if (!line) return;
  event.preventDefault();
  const area = document.querySelector(".editor textarea");
  const lines = area.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
  area.focus({ preventScroll: true });
  area.setSelectionRange(start, start + (lines[line - 1] ?? "").length);
  area.previousElementSibling.children[line - 1]?.scrollIntoView({ block: "center" });
});

// Ticks come back only with the page that they were made on: after Back or a reload.
const returning = performance.getEntriesByType("navigation")[0]?.type !== "navigate";
for (const form of $$("[data-draft]")) {
  if (form.method === "get" && !returning) dropDraft(form);
  else restoreDraft(form);
}
