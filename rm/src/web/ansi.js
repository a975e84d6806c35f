// Renders terminal output as text nodes in styled spans. Nothing in it is ever parsed as HTML.

// A control sequence, an operating system command, another escape, or a control character that is not whitespace.
const ESCAPE_PATTERN = /\x1b\[([0-?]*)[ -\/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -\/]*[0-~]?|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]/g;
const BASIC_COLORS = [
  "var(--muted)", "var(--red)", "var(--green)", "var(--amber)",
  "var(--accent)", "light-dark(#a11fa8, #ee8cf3)", "light-dark(#086f7d, #4fcfe0)", "var(--text)",
];
/** By SGR code: the CSS properties that it sets, or clears with an empty value. */
const SGR_ATTRIBUTES = {
  1: { fontWeight: "bold" }, 2: { opacity: "0.7" }, 3: { fontStyle: "italic" }, 4: { textDecoration: "underline" },
  22: { fontWeight: "", opacity: "" }, 23: { fontStyle: "" }, 24: { textDecoration: "" },
  39: { color: "" }, 49: { backgroundColor: "" },
};

/** @typedef {Record<string, string>} Style */

/** @param {number} index in xterm's palette of 256 colors */
function getPaletteColor(index) {
  if (index < 16) return BASIC_COLORS[index % 8];
  if (index >= 232) return `rgb(${Array(3).fill(8 + (index - 232) * 10)})`;
  return `rgb(${[36, 6, 1].map((weight) => Math.floor((index - 16) / weight) % 6).map((level) => level && 55 + level * 40)})`;
}

/** @param {Style} style @param {string} parameters of an SGR sequence @returns {Style} */
function applyGraphicRendition(style, parameters) {
  const codes = parameters.replace("::", ":").split(/[;:]/).map(Number);
  while (codes.length > 0) {
    const code = codes.shift() ?? 0;
    let color;
    if (code === 38 || code === 48) color = codes.shift() === 5 ? getPaletteColor(codes.shift() ?? 0) : `rgb(${codes.splice(0, 3)})`;
    else if ([3, 4, 9, 10].includes(Math.floor(code / 10)) && code % 10 < 8) color = BASIC_COLORS[code % 10];
    if (!color) style = code === 0 ? {} : { ...style, ...SGR_ATTRIBUTES[code] };
    else if ([3, 9].includes(Math.floor(code / 10))) style = { ...style, color };
    // A tint keeps the text readable in both themes.
    else style = { ...style, backgroundColor: `color-mix(in srgb, ${color} 25%, transparent)` };
  }
  return style;
}

/**
 * Appends `text` to `parent`, and returns the style in effect at its end. If a line was overwritten after a carriage
 * return, only its last version is shown.
 * @param {Element} parent @param {string} text @param {Style} style
 */
export function renderTerminalText(parent, text, style) {
  /** @type {{ text: string, style: Style }[]} */
  const runs = [];
  let [lineStart, isAtCarriageReturn, position] = [0, false, 0];
  /** @param {string} plainText */
  const appendPlainText = (plainText) => {
    for (const segment of plainText.split(/([\r\n])/).filter(Boolean)) {
      if (isAtCarriageReturn && segment !== "\r" && segment !== "\n") runs.length = lineStart;
      isAtCarriageReturn = segment === "\r";
      if (!isAtCarriageReturn) runs.push({ text: segment, style });
      if (segment === "\n") lineStart = runs.length;
    }
  };
  for (const match of text.matchAll(ESCAPE_PATTERN)) {
    appendPlainText(text.slice(position, match.index));
    position = match.index + match[0].length;
    if (match[2] === "m") style = applyGraphicRendition(style, match[1]);
    // Some progress bars move the cursor to the first column instead.
    if (match[2] === "G" && Number(match[1]) <= 1) appendPlainText("\r");
  }
  appendPlainText(text.slice(position));
  let mergedText = "";
  runs.forEach((run, index) => {
    mergedText += run.text;
    if (runs[index + 1]?.style === run.style) return;
    const span = parent.appendChild(document.createElement("span"));
    Object.assign(span.style, run.style);
    [span.textContent, mergedText] = [mergedText, ""];
  });
  return style;
}
