// Keeps a page up to date. Without this script, pages work but do not refresh.
"use strict";

const MAX_REFRESH_INTERVAL_MS = 5000;
const FOCUSABLE_SELECTOR = "a, button, input, select, summary";

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
}

/**
 * Changes only the nodes that differ, so that a selection, an open form and typed text survive the update.
 * @param {Node} node @param {Node} newNode
 */
function patchNode(node, newNode) {
  if (node.isEqualNode(newNode)) return;
  if (node.nodeName !== newNode.nodeName) return void node.parentNode?.replaceChild(newNode, node);
  if (!(node instanceof Element && newNode instanceof Element)) return void (node.nodeValue = newNode.nodeValue);
  if (node instanceof HTMLInputElement) return;
  for (const name of new Set([...node.getAttributeNames(), ...newNode.getAttributeNames()])) {
    const value = newNode.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  const [children, newChildren] = [[...node.childNodes], [...newNode.childNodes]];
  newChildren.forEach((child, index) => (children[index] ? patchNode(children[index], child) : node.append(child)));
  children.slice(newChildren.length).forEach((child) => child.remove());
}

/**
 * Keeps the focus on the same link when rows move. Skips a section that is being clicked; the next refresh updates it.
 * @param {Element} section @param {Element} newSection
 */
function updateSection(section, newSection) {
  if (section.querySelector("a:active, button:active")) return;
  const focusedCopy = section.contains(document.activeElement) ? document.activeElement?.cloneNode(true) : undefined;
  patchNode(section, newSection);
  if (!focusedCopy || focusedCopy.isEqualNode(document.activeElement)) return;
  const matchingElement = [...section.querySelectorAll(FOCUSABLE_SELECTOR)].find((element) => element.isEqualNode(focusedCopy));
  /** @type {HTMLElement | undefined} */ (matchingElement)?.focus({ preventScroll: true });
}

/** Tabs share the session's cookie, so each reloads when another signs out or signs in as a different user. */
function followUserChanges() {
  const [channel, user] = [new BroadcastChannel("user"), document.body.dataset.user];
  if (user) channel.onmessage = ({ data }) => data !== user && location.reload();
  if (user || document.querySelector("[data-signed-out]")) channel.postMessage(user ?? "");
}

/** @param {HTMLElement} status */
function startAutoRefresh(status) {
  /** @type {EventSource | undefined} */
  let eventSource;
  let [isRefreshing, isStale] = [false, false];
  /** @param {boolean} isLive */
  const showConnectionStatus = (isLive) => {
    const text = isLive ? "live" : "reconnecting";
    if (status.className !== text) status.textContent = status.className = text;
  };
  async function refreshPage() {
    isStale = true;
    while (isStale && !isRefreshing && !document.hidden) {
      [isRefreshing, isStale] = [true, false];
      try {
        const response = await fetch(location.href);
        if (response.status === 401) location.reload();
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        if (page.body.dataset.user && page.body.dataset.user !== document.body.dataset.user) location.reload();
        for (const section of document.querySelectorAll("main > [id]:not([data-static])")) {
          const newSection = page.getElementById(section.id);
          if (newSection) updateSection(section, newSection);
        }
        showConnectionStatus(response.ok);
      } catch {
        showConnectionStatus(false);
      }
      isRefreshing = false;
    }
  }
  // A browser opens at most six connections to a host, so a hidden tab closes its connection.
  function reconnectEventSource() {
    eventSource?.close();
    if (document.hidden) return;
    eventSource = new EventSource("/ui/changes");
    eventSource.onmessage = refreshPage;
    eventSource.onerror = () => showConnectionStatus(false);
  }
  document.addEventListener("visibilitychange", reconnectEventSource);
  // Resource usage and relative times change without an event.
  setInterval(() => (eventSource?.readyState === EventSource.OPEN ? refreshPage() : (reconnectEventSource(), refreshPage())), MAX_REFRESH_INTERVAL_MS);
  reconnectEventSource();
}

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  const status = document.getElementById("link");
  if (document.body.dataset.path) history.replaceState(null, "", document.body.dataset.path);
  followUserChanges();
  /** @type {HTMLAnchorElement | null} */
  const nextPageLink = document.querySelector("[data-go-on] ~ nav [rel=next]");
  if (nextPageLink) location.replace(nextPageLink.href);
  if (status) startAutoRefresh(status);
});

addEventListener("pageshow", (event) => {
  // A page from the back-forward cache may be another user's, and its form holds what was typed before leaving it.
  if (event.persisted) location.reload();
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape") document.querySelectorAll("details.confirm").forEach((dialog) => dialog.removeAttribute("open"));
});
