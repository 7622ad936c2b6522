// Keeps the page current. It fetches the page again and changes only what differs, so that the
// reader's place, focus, selection and typing stay. Everything else works without this file.
"use strict";

const EVERY_MS = 3000;
const TIMEOUT_MS = 15000;
const main = document.getElementById("main");
const toggle = document.getElementById("live");
const stale = document.getElementById("stale");
let timer = null;
let isFetching = false;
let updatedAt = new Date();

// Nodes of one kind stand in for each other. A form or a link that acts is only ever itself.
function kindOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const own = node.id || node.dataset.key || node.getAttribute("action") || node.getAttribute("href");
  return `${node.nodeName} ${own || node.getAttribute("name") || ""}`;
}

function copyAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (!old.matches("input, select")) {
    copyAttributes(old, fresh);
    updateChildren(old, fresh);
  }
}

function updateChildren(parent, fresh) {
  const unused = new Map();
  for (const node of parent.childNodes) {
    const kind = kindOf(node);
    if (!unused.has(kind)) unused.set(kind, []);
    unused.get(kind).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const old = unused.get(kindOf(node))?.shift();
    if (old) update(old, node);
    return old ?? node;
  });
  const focused = [...parent.children].find((node) => node.contains(document.activeElement));
  // A row that has the focus stays, struck out, or the next key would act on another row.
  if (focused?.matches("tr") && !wanted.includes(focused)) {
    focused.classList.add("is-gone");
    wanted.splice(focused.sectionRowIndex, 0, focused);
  }
  for (const node of [...parent.childNodes]) if (!wanted.includes(node)) node.remove();
  // Moving a node takes its focus away, so the others move around that one.
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || node === focused) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// Nothing may move under a pointer that is about to press a row's button, or under a selection.
function isReaderBusy() {
  const selection = document.getSelection();
  const isSelecting = !selection.isCollapsed && main.contains(selection.anchorNode);
  const isAiming = matchMedia("(hover: hover)").matches && main.querySelector(".buttons .actions:hover");
  return isSelecting || Boolean(isAiming);
}

function showStale(reason) {
  const text = reason && `${reason} This page is as it was at ${updatedAt.toLocaleTimeString()}.`;
  if (stale.textContent !== text) stale.textContent = text;
  document.body.classList.toggle("is-stale", Boolean(reason));
  if (isOn()) toggle.textContent = reason ? "Stale" : "Live";
}

async function refresh() {
  const response = await fetch(main.dataset.source, {
    headers: { "X-Refresh": "1" },
    redirect: "manual",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const content = page.getElementById("content");
  if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) {
    showStale("You are no longer signed in. Reload the page.");
  } else if (!content) {
    showStale(`The server answered with status ${response.status}.`);
  } else if (response.status >= 500 && !document.getElementById("problem")) {
    showStale(page.getElementById("problem").textContent);
  } else if (isOn() && !isReaderBusy()) {
    updateChildren(document.getElementById("content"), content);
    document.title = page.title;
    updatedAt = new Date();
    showStale("");
  }
}

function isOn() {
  return toggle.getAttribute("aria-pressed") === "true";
}

async function tick() {
  clearTimeout(timer);
  if (document.hidden || !isOn() || isFetching) return;
  isFetching = true;
  await refresh().catch(() => showStale("The console's server does not answer."));
  isFetching = false;
  timer = setTimeout(tick, EVERY_MS);
}

if (main.dataset.source) {
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    toggle.setAttribute("aria-pressed", String(!isOn()));
    toggle.textContent = isOn() ? "Live" : "Frozen";
    tick();
  });
  document.addEventListener("visibilitychange", tick);
  timer = setTimeout(tick, EVERY_MS);
}

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.closest?.("input, select, textarea");
  if (event.key === "/" && !isTyping && !(event.ctrlKey || event.metaKey || event.altKey)) {
    event.preventDefault();
    document.getElementById("find").focus();
  }
});
