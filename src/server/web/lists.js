// The lists of jobs and workers.

import { authorize, call } from "./api.js";
import { byId, duration, make, reporting, sizeChange } from "./dom.js";

const PAGE = 20;
const MAX_PAGE = 1000;
const ticked = new Set();
/** Rows by job, with what each shows. One that has not changed keeps its focus and selection. */
let rows = new Map();
let limit = PAGE;

function link(text, href, properties) {
  const grant = () => authorize(href);
  return make("a", { href, onclick: grant, onpointerdown: grant, ...properties }, text);
}

function action(text, method, path, question) {
  const onclick = reporting(async () => {
    if (question && !confirm(question)) return;
    await call(method, path);
    await refresh();
  });
  return make("button", { onclick }, text);
}

const GRADE_TONES = { excellent: "good", good: "good", fair: "warning", poor: "warning", broken: "bad" };

function standing({ state, checks, warnings, model_quality, output_quality, embedding_quality, publications = [] }) {
  const grade = (embedding_quality ?? model_quality ?? output_quality)?.grade;
  if (publications.some((publication) => publication.state === "failed")) return ["not published", "bad"];
  if (checks.some(({ name, passed }) => !passed && name !== "grade")) return ["missed limits", "bad"];
  if (grade) return [grade, GRADE_TONES[grade]];
  if (warnings.some(({ code }) => code === "high_error")) return ["damaged", "warning"];
  return [state, { succeeded: "good", failed: "bad", running: "plain" }[state] ?? ""];
}

function detail(job) {
  if (job.state === "running") {
    const left = job.seconds_left === null ? null : `about ${duration(job.seconds_left)} left`;
    const pace = [job.stage, left].filter(Boolean).join(", ");
    return [make("progress", { value: job.progress, ariaLabel: "Progress" }), pace];
  }
  const noise = job.summary?.sqnr_db ? `, ${job.summary.sqnr_db.toFixed(1)} dB` : "";
  const outputs = job.output_quality?.relative_error && `, output error ${job.output_quality.relative_error.toPrecision(2)}`;
  const cosine = job.embedding_quality?.mean_cosine && `, cosine ${job.embedding_quality.mean_cosine.toFixed(4)}`;
  const quality = cosine || (job.model_quality ? `, KL ${job.model_quality.kl_divergence.toPrecision(2)}` : outputs || noise);
  const scheme = job.options.smallest || job.options.target_bytes ? "a mix" : job.options.scheme;
  return [scheme, job.summary && `: ${sizeChange(job.summary)}${quality}`, job.error && `: ${job.error.detail}`];
}

function times({ created_at, started_at, finished_at, cached, batch_id }) {
  const submitted = new Date(created_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const took = started_at && finished_at && `took ${duration((new Date(finished_at) - new Date(started_at)) / 1000)}`;
  return [`Submitted ${submitted}`, batch_id && "in a batch", cached ? "with a stored result" : took].filter(Boolean).join(", ");
}

function actions({ id, state, files, batch_id }) {
  const path = `jobs/${id}`;
  if (state === "queued" || state === "running") return [action("Cancel", "POST", `${path}/cancel`)];
  const remove = action("Delete", "DELETE", path, "Delete this job and its result?");
  if (state !== "succeeded") return [remove];
  const result = files.length === 1 ? `files/${encodeURIComponent(files[0].path)}` : "archive";
  const page = (text, route) => link(text, `${route}?format=html`, { target: "_blank" });
  const comparison = batch_id ? [page("Comparison", `comparisons/${batch_id}`)] : [];
  return [...comparison, page("Report", `${path}/report`), link("Download", `${path}/${result}`), remove];
}

function publication({ destination, state, error }) {
  const words = { pending: "Will be published to", publishing: "Publishing to", published: "Published to" }[state] ?? "Not published to";
  return make("span", { className: "publication note" }, `${words} ${destination}`, error && `: ${error}`);
}

function jobRow(job) {
  const [word, tone] = standing(job);
  const onchange = ({ target }) => {
    ticked[target.checked ? "add" : "delete"](job.id);
    byId("compare").disabled = ticked.size < 2;
  };
  const tick = make("input", { type: "checkbox", disabled: job.state !== "succeeded", checked: ticked.has(job.id), onchange });
  return make("div", { className: "row" },
    make("label", {}, tick, job.name ?? job.source ?? job.id),
    make("span", { className: `state ${tone}` }, word),
    make("span", { className: "detail note" }, ...detail(job)),
    make("span", { className: "actions" }, ...actions(job)),
    make("span", { className: "times note" }, times(job)),
    ...(job.publications ?? []).map(publication));
}

function showJobs({ items, next_cursor }) {
  rows = new Map(items.map((job) => {
    const [shown, old] = [JSON.stringify(job), rows.get(job.id)];
    return [job.id, old?.shown === shown ? old : { shown, row: jobRow(job) }];
  }));
  const [list, wanted] = [byId("jobs"), new Set([...rows.values()].map(({ row }) => row))];
  for (const row of [...list.children]) if (!wanted.has(row)) row.remove();
  [...wanted].forEach((row, index) => list.children[index] === row || list.insertBefore(row, list.children[index]));
  for (const id of ticked) if (!rows.has(id)) ticked.delete(id);
  byId("compare").disabled = ticked.size < 2;
  byId("about-jobs").textContent = items.length ? "" : "None yet";
  byId("more").hidden = next_cursor === null || limit >= MAX_PAGE;
}

function showWorkers({ items }) {
  const row = ({ host, device, description, state, reason }) => make("div", { className: "row" },
    make("label", {}, `${device} on ${host}`),
    make("span", { className: `state ${state === "busy" ? "plain" : ""}` }, state),
    make("span", { className: "detail note" }, description, reason && `, since ${reason}`));
  const none = make("p", { className: "note" }, "None is running, so jobs wait.");
  byId("workers").replaceChildren(...(items.length ? items.map(row) : [none]));
}

/** Resolves to whether any job, or its publishing, is unfinished. */
export async function refresh() {
  const [jobs, workers] = await Promise.all([call("GET", `jobs?limit=${limit}`), call("GET", "workers")]);
  showJobs(jobs);
  showWorkers(workers);
  return jobs.items.flatMap((job) => [job, ...(job.publications ?? [])]).some(({ finished_at }) => finished_at === null);
}

export function setUpLists() {
  byId("more").onclick = reporting(() => {
    limit = Math.min(5 * limit, MAX_PAGE);
    return refresh();
  });
  byId("compare").onclick = reporting(async () => {
    const { id, state } = await call("POST", "comparisons?wait=50", { rows: [...ticked].map((job_id) => ({ job_id })) });
    if (state !== "succeeded") throw new Error(`The comparison is ${state}. Try again when a worker is free.`);
    link("", `comparisons/${id}?format=html`).click();
  });
}
