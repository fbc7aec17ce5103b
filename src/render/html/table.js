"use strict";
// A cell is a string, or a figure as [text, value], where a missing value is null.
const element = (id) => document.getElementById(id);
const table = element("sortable");
const rows = JSON.parse(element("rows").textContent);
const pageRows = Number(table.dataset.page);
const collator = new Intl.Collator(undefined, { numeric: true });
let shown = rows;
let first = 0;

function draw() {
  const body = document.createElement("tbody");
  for (const row of shown.slice(first, first + pageRows)) {
    const line = body.insertRow();
    for (const cell of row) {
      const isFigure = Array.isArray(cell);
      Object.assign(line.insertCell(), { textContent: isFigure ? cell[0] : cell, className: isFigure ? "figure" : "" });
    }
  }
  table.tBodies[0].replaceWith(body);
  const end = Math.min(first + pageRows, shown.length);
  element("range").textContent = `${Math.min(first + 1, end)} to ${end} of ${shown.length}`;
  element("previous").disabled = first === 0;
  element("next").disabled = end === shown.length;
}

function filter() {
  const wanted = element("filter").value.toLowerCase();
  const matches = (cell) => !Array.isArray(cell) && cell.toLowerCase().includes(wanted);
  shown = wanted ? rows.filter((row) => row.some(matches)) : rows;
  first = 0;
  draw();
}

function sortBy(heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";
  rows.sort((one, another) => {
    const [a, b] = [one[heading.cellIndex], another[heading.cellIndex]];
    if (!Array.isArray(a)) return direction * collator.compare(a, b);
    return (a[1] === null) - (b[1] === null) || direction * (a[1] - b[1]);
  });
  filter();
}

for (const heading of table.tHead.rows[0].cells) heading.onclick = () => sortBy(heading);
for (const [id, step] of [["previous", -pageRows], ["next", pageRows]]) {
  element(id).onclick = () => {
    first += step;
    draw();
  };
}
element("filter").oninput = filter;
for (const id of ["filter", "previous", "next"]) element(id).hidden = rows.length <= (id === "filter" ? 10 : pageRows);
draw();
