// The form for a new job, or for a batch of them.

import { call } from "./api.js";
import { chooseGraphRuntime, jobOptions, setUpChoices, wantsGraph } from "./choices.js";
import { afterTyping, banner, byId, chip, duration, make, reporting, size, sizeChange } from "./dom.js";
import { Model, Source, filesUnder, hasGraph, hasOnlyGraph } from "./model.js";

// The server knows a checkpoint of samples by the path of its one file.
const SAMPLES_PATH = "model.samples";
let model = null;
let adapter = null;
let samples = null;
let latestPlan = 0;

const showSent = (share) => Object.assign(byId("sent"), { hidden: share === null, value: share ?? 0 });

/** Resolves to the fields that name what goes with the model. */
async function attachments() {
  return { ...(await adapter?.field("adapter_id", "adapter_source")), ...(wantsGraph() && (await samples?.field("samples_id"))) };
}

function describeRuntime({ runtime, version, unsupported_cards: cards }) {
  return [runtime, version, cards.length && `(not on ${cards.join(" or ")})`].filter(Boolean).join(" ");
}

function loadsIn({ runtimes }) {
  const names = runtimes.filter(({ loads }) => loads).map(describeRuntime);
  return names.length ? `. Loads in ${names.join(", ")}` : "";
}

function time({ effort, estimated_seconds }) {
  return `. ${["calibrated", "best"].includes(effort) ? "Calibrated, in" : "Takes"} about ${duration(estimated_seconds)}`;
}

/** `label` tells one of several plans from the others. */
function describe(plan, label) {
  const bits = plan.bits_per_weight === null ? "" : `, ${plan.bits_per_weight.toFixed(2)} bits a weight`;
  const title = () => make("strong", {}, `${label}Planned size${plan.sizes_are_upper_bounds ? ", at most" : ""} `);
  return [
    ...(plan.runnable ? [banner("plain", title(), sizeChange(plan) + bits + loadsIn(plan) + time(plan))] : []),
    ...(plan.adapter ? [banner("plain", label, plan.adapter)] : []),
    ...plan.blockers.map(({ message }) => banner("bad", label, message)),
    ...plan.warnings.map(({ message }) => banner("warning", label, message)),
  ];
}

async function showPlans() {
  const turn = ++latestPlan;
  byId("submit").disabled = true;
  if (!model) return byId("plan").replaceChildren();
  const [jobs, uploads] = [jobOptions(), model instanceof Model && !model.hasHeaders];
  byId("plan").replaceChildren(make("p", { className: "note" }, uploads ? "Uploading, to plan it…" : "Planning…"));
  const plan = async (options) => model.plan({ ...options, ...publishing(), ...(await attachments()) });
  const refusal = (error) => ({ blockers: [error], warnings: [], bits_per_weight: null });
  const plans = [];
  for (const options of jobs) plans.push(await plan(options).catch(refusal));
  if (turn !== latestPlan) return;
  byId("plan").replaceChildren(...plans.flatMap((plan, index) => describe(plan, jobs.length > 1 ? `${jobs[index].scheme}: ` : "")));
  byId("submit").disabled = !plans.every(({ runnable }) => runnable);
}

function publishing() {
  const destination = byId("destination").value.trim();
  return destination ? { destination, overwrite: byId("overwrite").value } : {};
}

function choose(files) {
  if (!files.length) throw new Error("There are no files in that.");
  if (hasOnlyGraph(files)) chooseGraphRuntime();
  model = new Model(files, showSent, wantsGraph());
  byId("source").value = "";
  const count = model.files.length === 1 ? "1 file" : `${model.files.length} files`;
  const leftOut = model.leftOut.length ? `. Other copies of the weights are left out: ${model.leftOut.join(", ")}` : "";
  byId("chosen").textContent = byId("name").value = model.name;
  byId("chosen-detail").textContent = `${count}, ${size(model.bytes)}${leftOut}`;
  return showPlans();
}

/** Of a folder that has both a graph and other weights, the runtime decides which is sent. */
function followChoices() {
  const hasBoth = model instanceof Model && hasGraph(model.chosen) && !hasOnlyGraph(model.chosen);
  return hasBoth && model.isGraph !== wantsGraph() ? choose(model.chosen) : showPlans();
}

function chooseSamples([chosen]) {
  samples = chosen ? Object.assign(new Model([{ ...chosen, path: SAMPLES_PATH }], showSent), { name: chosen.path }) : null;
  const shown = samples ? [chip(`Runs on ${samples.name}, ${size(samples.bytes)}`, () => chooseSamples([]))] : [];
  byId("chosen-samples").replaceChildren(...shown);
  return showPlans();
}

function chooseAdapter(files) {
  adapter = files.length ? new Model(files, showSent) : null;
  byId("adapter-source").value = "";
  const shown = adapter ? [chip(`Merges ${adapter.name}, ${size(adapter.bytes)}`, () => chooseAdapter([]))] : [];
  byId("chosen-adapter").replaceChildren(...shown);
  return showPlans();
}

/** What is typed takes the place of any files that were chosen. */
function acceptSources() {
  const unchosen = ["chosen", "chosen-detail"].map((id) => [id, byId(id).textContent]);
  const typed = (id) => (byId(id).value.trim() ? new Source(byId(id).value.trim()) : null);
  const replan = afterTyping(showPlans);
  const accept = (id, take) => {
    byId(id).oninput = () => {
      take(typed(id));
      latestPlan++;
      byId("submit").disabled = true;
      replan();
    };
  };
  accept("source", (source) => {
    if (model instanceof Model) byId("name").value = "";
    model = source;
    for (const [id, text] of unchosen) byId(id).textContent = text;
  });
  accept("adapter-source", (source) => {
    adapter = source;
    byId("chosen-adapter").replaceChildren();
  });
}

function acceptFiles() {
  for (const button of document.querySelectorAll("[data-picks]")) {
    const input = byId(button.dataset.picks);
    button.onclick = () => input.click();
    input.onchange = reporting(() => {
      const files = [...input.files].map((file) => ({ file, path: file.webkitRelativePath || file.name }));
      input.value = "";
      return ({ adapter: chooseAdapter, samples: chooseSamples }[input.id] ?? choose)(files);
    });
  }
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.add("dragging");
  };
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondrop = reporting(async (event) => {
    event.preventDefault();
    document.ondragleave();
    await choose(await filesUnder([...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean)));
  });
}

export function setUpForm(onSubmitted) {
  acceptFiles();
  acceptSources();
  setUpChoices(followChoices);
  byId("destination").oninput = ({ target }) => (byId("overwrite-field").hidden = !target.value.trim());
  // Planning on every change would disable the button under the click that leaves the field.
  byId("destination").onchange = () => byId("submit").disabled && showPlans();
  byId("new-job").onsubmit = reporting(async (event) => {
    event.preventDefault();
    const [jobs, common] = [jobOptions(), { name: byId("name").value, ...publishing() }];
    byId("submit").disabled = true;
    try {
      Object.assign(common, await model.field("checkpoint_id", "source"), await attachments());
      await (jobs.length > 1 ? call("POST", "batches", { ...common, jobs }) : call("POST", "jobs", { ...common, ...jobs[0] }));
    } finally {
      byId("submit").disabled = false;
    }
    await onSubmitted();
  });
}
