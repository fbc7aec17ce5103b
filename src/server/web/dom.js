// Builds elements. Strings become text nodes, so no name is ever read as markup.

const TYPING_PAUSE_MS = 400;

export const byId = (id) => document.getElementById(id);

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const banner = (tone, ...children) => make("p", { className: `banner ${tone}` }, ...children);

/** A choice that a click takes back. */
export const chip = (text, onclick) => make("button", { type: "button", ariaLabel: `Remove ${text}`, onclick }, `${text} ×`);

export function size(bytes) {
  const units = [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"], [1e3, "kB"]];
  const [scale, unit] = units.find(([least]) => bytes >= least) ?? [];
  return unit ? `${(bytes / scale).toFixed(2)} ${unit}` : `${bytes} B`;
}

export const sizeChange = (sizes) => `${size(sizes.original_bytes)} → ${size(sizes.output_bytes)}`;

/** Wraps an event handler, so that its failure is shown. */
export const reporting = (handler) => async (event) => {
  try {
    byId("trouble").hidden = true;
    await handler(event);
  } catch (error) {
    Object.assign(byId("trouble"), { textContent: error.message, hidden: false }).scrollIntoView({ block: "nearest" });
  }
};

/** Wraps an input's handler, so that it runs once the user pauses. */
export function afterTyping(handler) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(handler, TYPING_PAUSE_MS);
  };
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.ceil(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
