// Shows one page of a container's log, or follows its end. Positions are byte offsets in the stream.
import { renderTerminalText } from "/ui/ansi.js";

const PAGE_BYTES = 128 * 1024;
const MAX_FOLLOWED_BYTES = 4 * PAGE_BYTES;
/** An unfinished line is rendered again as it grows, until it is this long. */
const MAX_PENDING_BYTES = 32 * 1024;
const MAX_CONTINUATION_BYTES = 3;
const RENDER_DELAY_MS = 50;
const RETRY_DELAY_MS = 500;

const [log, errorLine, pager] = ["log", "log-error", "log-pages"].map((id) => /** @type {HTMLElement} */ (document.getElementById(id)));
const { logs, stream } = log.dataset;
const otherStream = stream === "stdout" ? "stderr" : "stdout";
/** Undefined while the page follows the log's end. */
const pageStart = log.dataset.offset === undefined ? undefined : Number(log.dataset.offset);
const pageEnd = (pageStart ?? Infinity) + PAGE_BYTES;

/** @param {number} byte */
const isContinuationByte = (byte) => (byte & 0xc0) === 0x80;
/** @param {Uint8Array} bytes */
const decodeWholeCharacters = (bytes) => new TextDecoder().decode(bytes, { stream: true });

/** The rendered blocks, which can be removed from the front, and the bytes that are not yet rendered. */
const view = {
  /** @type {{ element: Element, start: number }[]} */
  blocks: [],
  /** @type {Uint8Array[]} */
  pending: [],
  pendingStart: 0,
  pendingElement: document.createElement("span"),
  style: {},
  /** The offset after the last byte received. Undefined before the first response. @type {number | undefined} */
  end: pageStart,
  hasLaterPage: false,
  isRenderScheduled: false,
};

/** @param {string} text @param {number} length the number of stream bytes that `text` represents */
function appendBlock(text, length) {
  const element = log.appendChild(document.createElement("span"));
  view.style = renderTerminalText(element, text, view.style);
  view.blocks.push({ element, start: view.pendingStart });
  view.pendingStart += length;
}

/** @param {boolean} isComplete whether no more bytes follow the pending ones */
function renderPendingBytes(isComplete = false) {
  const isScrolledToEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  let bytes = new Uint8Array(view.pending.reduce((length, chunk) => length + chunk.length, 0));
  view.pending.reduce((offset, chunk) => (bytes.set(chunk, offset), offset + chunk.length), 0);
  let skippedBytes = Math.max(0, bytes.length - MAX_FOLLOWED_BYTES);
  if (skippedBytes > 0) view.blocks.splice(0).forEach((block) => block.element.remove());
  // A character that begins before this page belongs to the page before.
  const isFirstBlock = view.blocks.length === 0 && view.pendingStart + skippedBytes > 0;
  for (let count = 0; isFirstBlock && count < MAX_CONTINUATION_BYTES && isContinuationByte(bytes[skippedBytes]); count++) skippedBytes++;
  [bytes, view.pendingStart] = [bytes.subarray(skippedBytes), view.pendingStart + skippedBytes];

  view.pendingElement.remove();
  let length = isComplete ? bytes.length : bytes.lastIndexOf(0x0a) + 1;
  if (bytes.length - length > MAX_PENDING_BYTES) {
    const lastCarriageReturn = bytes.lastIndexOf(0x0d, bytes.length - 2);
    // What precedes the line's last carriage return was overwritten, so it is dropped.
    if (lastCarriageReturn > length) {
      appendBlock(decodeWholeCharacters(bytes.subarray(0, length)), lastCarriageReturn);
      [bytes, length] = [bytes.subarray(lastCarriageReturn), 0];
    } else {
      length = bytes.length - 1;
      for (let count = 0; count < MAX_CONTINUATION_BYTES && isContinuationByte(bytes[length]); count++) length--;
    }
  }
  if (length > 0) appendBlock(new TextDecoder().decode(bytes.subarray(0, length)), length);
  view.pending = [bytes.slice(length)];
  if (length < bytes.length) {
    view.pendingElement = log.appendChild(document.createElement("span"));
    renderTerminalText(view.pendingElement, decodeWholeCharacters(view.pending[0]), view.style);
  }
  while (view.blocks.length > 1 && view.pendingStart - view.blocks[0].start > MAX_FOLLOWED_BYTES) view.blocks.shift()?.element.remove();
  if (isScrolledToEnd && pageStart === undefined) log.scrollTop = log.scrollHeight;
  renderPager();
}

function renderPager() {
  const start = pageStart ?? view.blocks[0]?.start ?? view.pendingStart;
  /** @param {string} label @param {number} [offset] */
  const createLink = (label, offset) =>
    Object.assign(document.createElement("a"), { textContent: label, href: `?stream=${stream}${offset === undefined ? "" : `&offset=${offset}`}` });
  const notice = `The first ${start.toLocaleString("en")} ${start === 1 ? "byte is" : "bytes are"} not shown.`;
  const items = [
    ...(start > 0 ? [notice, createLink("Start", 0), createLink("← Earlier", Math.max(0, start - PAGE_BYTES))] : []),
    ...(view.hasLaterPage ? [createLink("Later →", Math.max(pageEnd, view.end ?? 0))] : []),
    ...(pageStart === undefined ? [] : [createLink("Follow the end")]),
  ];
  // Replacing an unchanged link would remove its focus.
  const key = `${start} ${view.hasLaterPage}`;
  if (pager.dataset.key !== key) pager.replaceChildren(...items);
  pager.dataset.key = key;
}

/** @param {Uint8Array} chunk */
function receiveChunk(chunk) {
  let length = Math.max(0, Math.min(chunk.length, pageEnd - (view.end ?? 0)));
  while (length < chunk.length && isContinuationByte(chunk[length]) && (view.end ?? 0) + length < pageEnd + MAX_CONTINUATION_BYTES) length++;
  view.hasLaterPage = length < chunk.length;
  view.pending.push(chunk.subarray(0, length));
  view.end = (view.end ?? 0) + length;
  if (view.isRenderScheduled) return;
  view.isRenderScheduled = true;
  setTimeout(() => ((view.isRenderScheduled = false), renderPendingBytes()), RENDER_DELAY_MS);
}

/** Reads from where the last read stopped. Returns whether there is no more to read. @param {AbortSignal} signal */
async function readLog(signal) {
  const position = view.end === undefined ? `tail=${PAGE_BYTES}` : `offset=${view.end}`;
  const extent = pageStart === undefined ? "follow=true" : `length=${PAGE_BYTES + MAX_CONTINUATION_BYTES + 1}`;
  const response = await fetch(`${logs}/${stream}?exact=true&${position}&${extent}`, { signal });
  if (!response.ok || !response.body) {
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const isTransient = response.status >= 500 || response.status === 429;
    showError(page.querySelector("main p")?.textContent ?? response.statusText, isTransient);
    return !isTransient;
  }
  [errorLine.textContent, log.dataset.empty] = ["", `Nothing on ${stream} yet.`];
  const start = Number(response.headers.get("heddle-offset") ?? view.end ?? 0);
  if (view.end === undefined || view.end === pageStart) view.pendingStart = view.end ?? start;
  if (view.end !== undefined && start > view.end) {
    renderPendingBytes(true);
    appendBlock(`\n[${(start - view.end).toLocaleString("en")} bytes were not kept here]\n`, start - view.end);
  }
  view.end = Math.max(start, view.end ?? 0);
  for (const reader = response.body.getReader(); !view.hasLaterPage; ) {
    const { value, done } = await reader.read();
    if (done) break;
    receiveChunk(value);
  }
  renderPendingBytes(true);
  const missingBytes = Number(response.headers.get("heddle-end")) - view.end;
  if (missingBytes > 0 && !view.hasLaterPage) appendBlock(`\n[the last ${missingBytes.toLocaleString("en")} bytes were not kept]\n`, 0);
  log.dataset.empty = view.end > 0 ? "The log ends before this page." : `It wrote nothing to ${stream}.`;
  return true;
}

/** @param {string} cause @param {boolean} isTransient */
function showError(cause, isTransient) {
  errorLine.textContent = `Cannot read the log: ${cause}${isTransient ? ". Retrying…" : ""}`;
  log.dataset.empty = "The log is not available.";
}

/** Shows the other stream instead of an empty one that the user did not choose. */
async function switchToStreamWithOutput() {
  if (view.end !== 0 || pageStart !== undefined || "chosen" in log.dataset) return;
  const response = await fetch(`${logs}/${otherStream}?length=1`).catch(() => undefined);
  if (response?.ok && (await response.text()) && view.end === 0) location.replace(`?stream=${otherStream}`);
}

let abortController = new AbortController();
// A browser opens at most six connections to a host, so a hidden tab closes its connection.
document.addEventListener("visibilitychange", () => abortController.abort());
const streamCheckTimer = setInterval(() => document.hidden || switchToStreamWithOutput(), 4 * RETRY_DELAY_MS);
for (let failureCount = 0; ; await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS))) {
  if (document.hidden) continue;
  abortController = new AbortController();
  const previousEnd = view.end;
  try {
    if (await readLog(abortController.signal)) break;
  } catch {
    // A read also fails at a gap in the log, and the next one resumes after it.
    failureCount = abortController.signal.aborted || view.end !== previousEnd ? 0 : failureCount + 1;
    if (failureCount > 1) showError("the resource manager does not answer", true);
  }
}
abortController.abort();
clearInterval(streamCheckTimer);
await switchToStreamWithOutput();
