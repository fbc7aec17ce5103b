// The form for a new job.

import { call } from "./api.js";
import { banner, byId, make, reporting, size, sizeChange } from "./dom.js";
import { Model, filesUnder } from "./model.js";

let schemes = [];
let model = null;
let latestPlan = 0;

const OPTIONS = ["scheme", "format", "effort", "evaluate"];
const options = () => Object.fromEntries(OPTIONS.map((name) => [name, byId(name).value]));
const choices = (names) => names.map((name) => new Option(name));

export async function loadSchemes() {
  if (schemes.length) return;
  // `custom` needs options that only the API and the command line take.
  schemes = (await call("GET", "schemes")).items.filter(({ name }) => name !== "custom");
  byId("scheme").replaceChildren(...choices(schemes.map(({ name }) => name)));
  showScheme();
}

function showScheme() {
  const { scheme, format } = options();
  const { description, formats } = schemes.find(({ name }) => name === scheme);
  byId("about-scheme").textContent = description;
  byId("format").replaceChildren(...choices(formats));
  if (formats.includes(format)) byId("format").value = format;
}

function loadsIn({ runtimes }) {
  const names = runtimes.filter(({ loads }) => loads).map(({ runtime }) => runtime);
  return names.length ? `. Loads in ${names.join(", ")}` : "";
}

function describe(plan) {
  const bits = plan.bits_per_weight === null ? "" : `, ${plan.bits_per_weight.toFixed(2)} bits a weight`;
  return [
    ...(plan.runnable ? [banner("plain", make("strong", {}, "Planned size "), sizeChange(plan) + bits + loadsIn(plan))] : []),
    ...plan.blockers.map(({ message }) => banner("bad", message)),
    ...plan.warnings.map(({ message }) => banner("warning", message)),
  ];
}

async function showPlan() {
  if (!model) return;
  const turn = ++latestPlan;
  byId("submit").disabled = true;
  byId("plan").replaceChildren(make("p", { className: "note" }, model.hasHeaders ? "Planning…" : "Uploading, to plan it…"));
  const plan = await model.plan(options()).catch((error) => ({ blockers: [error], warnings: [], bits_per_weight: null }));
  if (turn !== latestPlan) return;
  byId("plan").replaceChildren(...describe(plan));
  byId("submit").disabled = !plan.runnable;
}

function choose(files) {
  if (!files.length) throw new Error("There are no files in that.");
  model = new Model(files, (share) => Object.assign(byId("sent"), { hidden: share === null, value: share ?? 0 }));
  const count = model.files.length === 1 ? "1 file" : `${model.files.length} files`;
  const leftOut = model.leftOut.length ? `. Other copies of the weights are left out: ${model.leftOut.join(", ")}` : "";
  byId("chosen").textContent = byId("name").value = model.name;
  byId("chosen-detail").textContent = `${count}, ${size(model.bytes)}${leftOut}`;
  return showPlan();
}

function acceptFiles() {
  for (const button of document.querySelectorAll("[data-picks]")) {
    const input = byId(button.dataset.picks);
    button.onclick = () => input.click();
    input.onchange = reporting(() => {
      const files = [...input.files].map((file) => ({ file, path: file.webkitRelativePath || file.name }));
      input.value = "";
      return choose(files);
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
  for (const name of OPTIONS) byId(name).onchange = showPlan;
  byId("scheme").onchange = () => {
    showScheme();
    showPlan();
  };
  byId("new-job").onsubmit = reporting(async (event) => {
    event.preventDefault();
    const request = { ...options(), name: byId("name").value };
    byId("submit").disabled = true;
    try {
      await call("POST", "jobs", { ...request, checkpoint_id: await model.upload() });
    } finally {
      byId("submit").disabled = false;
    }
    await onSubmitted();
  });
}
