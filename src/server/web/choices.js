// The form's options: where the result will run, in which schemes, and to what target.

import { call } from "./api.js";
import { byId, chip } from "./dom.js";

const TYPING_PAUSE_MS = 400;
let schemes = [];
/** The schemes to make besides the main one. */
const others = new Set();
let onChange;

const runtime = () => document.querySelector("[name=runtime]:checked").value;
const wanted = () => [...new Set([byId("scheme").value, ...others])];
const find = (wantedName) => schemes.find(({ name }) => name === wantedName);
const options = (names) => names.map((name) => new Option(name));

function offered() {
  return schemes.filter(({ runtimes }) => !runtime() || runtimes.includes(runtime())).map(({ name }) => name);
}

function target() {
  if (byId("aim").value === "quality") {
    return { smallest: true, limits: JSON.stringify({ max_kl_divergence: byId("quality").valueAsNumber }) };
  }
  const megabytes = byId("aim").value === "size" && byId("size").valueAsNumber;
  return megabytes ? { target_bytes: Math.round(1e6 * megabytes) } : {};
}

/** One set for each scheme. A scheme that lacks the chosen format takes its own. */
export function jobOptions() {
  const common = { runtime: runtime(), effort: byId("effort").value, evaluate: byId("evaluate").value, ...target() };
  const format = (scheme) => (!runtime() && find(scheme).formats.includes(byId("format").value) ? byId("format").value : "");
  return wanted().map((scheme) => ({ ...common, scheme, format: format(scheme) }));
}

export async function loadSchemes() {
  if (schemes.length) return;
  // `custom` needs options that only the API and the command line take.
  schemes = (await call("GET", "schemes")).items.filter(({ name }) => name !== "custom");
  showRuntime();
}

function showRuntime() {
  byId("scheme").replaceChildren(...options(offered()));
  byId("scheme").value = schemes.find(({ default_for }) => default_for.includes(runtime()))?.name ?? offered()[0];
  byId("format-field").hidden = Boolean(runtime());
  for (const scheme of others) if (!offered().includes(scheme)) others.delete(scheme);
  showSchemes();
}

function showSchemes() {
  const [{ name, description, formats }, format] = [find(byId("scheme").value), byId("format").value];
  others.delete(name);
  byId("about-scheme").textContent = `${name}: ${description}`;
  byId("format").replaceChildren(...options(formats));
  if (formats.includes(format)) byId("format").value = format;
  byId("another").replaceChildren(new Option("…", ""), ...options(offered().filter((scheme) => !wanted().includes(scheme))));
  const remove = (scheme) => () => {
    others.delete(scheme);
    showSchemes();
    onChange();
  };
  byId("others").replaceChildren(...[...others].map((scheme) => chip(scheme, remove(scheme))));
}

export function setUpChoices(changed) {
  onChange = changed;
  const on = (id, show) => {
    byId(id).onchange = () => {
      show?.();
      changed();
    };
  };
  on("runtimes", showRuntime);
  on("scheme", showSchemes);
  on("another", () => {
    others.add(byId("another").value);
    showSchemes();
  });
  on("aim", () => ["size", "quality"].forEach((aim) => (byId(`${aim}-field`).hidden = byId("aim").value !== aim)));
  for (const id of ["format", "effort", "evaluate"]) on(id);
  let timer;
  byId("size").oninput = byId("quality").oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(changed, TYPING_PAUSE_MS);
  };
}
