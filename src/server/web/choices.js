// The form's options: where the result will run, in which schemes, and to what target.

import { call } from "./api.js";
import { afterTyping, byId, chip, make } from "./dom.js";

const EFFORTS = {
  auto: "Calibrates a scheme of under 8 bits if the model can be run, and searches otherwise.",
  fast: "Rounds each weight to the nearest value. It is the quickest, and loses the most.",
  search: "Tries several scales for each block of weights, without running the model.",
  calibrated: "Runs the model on a text, and rounds each matrix so that it gives the original's output.",
  best: "Calibrates with a backward pass too. It loses the least, and is a job for a GPU.",
};
const MEASURES = {
  false: "The report says how far the weights moved. A job that calibrates is graded on its predictions anyway.",
  true: "Runs the original and the result on a text, and grades how alike they predict it.",
};
const ROTATION = "Spreads a language model's outliers before rounding. Adapters for the original no longer fit, and a tied head is untied.";
const ON_SAMPLES = "With samples, the job calibrates on some of them, and grades the outputs on the others.";
const GRAPH_RUNTIME = "onnxruntime";
let schemes = [];
/** The schemes to make besides the main one. */
const others = new Set();
let onChange;

const runtime = () => document.querySelector("[name=runtime]:checked").value;
export const wantsGraph = () => runtime() === GRAPH_RUNTIME;
const wanted = () => [...new Set([byId("scheme").value, ...others])];
const find = (wantedName) => schemes.find(({ name }) => name === wantedName);
const options = (names) => names.map((name) => new Option(name));

function offered() {
  return schemes.filter(({ runtimes }) => !runtime() || runtimes.includes(runtime())).map(({ name }) => name);
}

/** The limits on a graph's outputs hold with any target. A blank field gives null, which is no limit. */
function limits() {
  const number = (id) => byId(id).valueAsNumber;
  if (wantsGraph()) return { max_output_error: number("output-error"), min_top1_agreement: number("agreement") };
  return byId("aim").value === "quality" ? { max_kl_divergence: number("quality") } : {};
}

function target() {
  if (byId("aim").value === "quality") return { smallest: true };
  const megabytes = byId("aim").value === "size" && byId("size").valueAsNumber;
  return megabytes ? { target_bytes: Math.round(1e6 * megabytes) } : {};
}

/** One set for each scheme. A scheme that lacks the chosen format takes its own. */
export function jobOptions() {
  const evaluate = wantsGraph() ? "" : byId("evaluate").value;
  const rotate = wantsGraph() ? "" : byId("rotate").value;
  const common = { runtime: runtime(), effort: byId("effort").value, evaluate, rotate, limits: JSON.stringify(limits()), ...target() };
  const format = (scheme) => (!runtime() && find(scheme).formats.includes(byId("format").value) ? byId("format").value : "");
  return wanted().map((scheme) => ({ ...common, scheme, format: format(scheme) }));
}

export async function loadSchemes() {
  if (schemes.length) return;
  // `custom` needs options that only the API and the command line take.
  schemes = (await call("GET", "schemes")).items.filter(({ name }) => name !== "custom");
  showRuntime();
}

export function chooseGraphRuntime() {
  if (wantsGraph()) return;
  document.querySelector(`[name=runtime][value=${GRAPH_RUNTIME}]`).checked = true;
  showRuntime();
}

function showAim() {
  byId("size-field").hidden = byId("aim").value !== "size";
  byId("quality-field").hidden = byId("aim").value !== "quality" || wantsGraph();
}

function showRuntime() {
  for (const element of document.querySelectorAll(".for-graph")) element.hidden = !wantsGraph();
  for (const id of ["evaluate-field", "rotate-field"]) byId(id).hidden = wantsGraph();
  showAim();
  byId("scheme").replaceChildren(...options(offered()));
  byId("scheme").value = schemes.find(({ default_for }) => default_for.includes(runtime()))?.name ?? offered()[0];
  byId("format-field").hidden = Boolean(runtime());
  for (const scheme of others) if (!offered().includes(scheme)) others.delete(scheme);
  showSchemes();
}

function explain() {
  const [scheme, effort] = [find(byId("scheme").value), byId("effort").value];
  const method = wantsGraph() ? [["Samples", ON_SAMPLES]] : [["Effort", EFFORTS[effort]], ["Measure", MEASURES[byId("evaluate").value]]];
  const rotation = !wantsGraph() && byId("rotate").value ? [["Rotate", ROTATION]] : [];
  const entries = [[scheme.name, scheme.description], ...method, ...rotation];
  byId("about").replaceChildren(...entries.flatMap(([term, meaning]) => [make("dt", {}, term), make("dd", {}, meaning)]));
}

function showSchemes() {
  const [{ name, formats }, format] = [find(byId("scheme").value), byId("format").value];
  others.delete(name);
  explain();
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
  on("aim", showAim);
  for (const id of ["format", "effort", "evaluate", "rotate"]) on(id, explain);
  const replan = afterTyping(changed);
  for (const id of ["size", "quality", "output-error", "agreement"]) byId(id).oninput = replan;
}
