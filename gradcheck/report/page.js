"use strict";
// Only one page of rows is ever in the document, so a large report stays quick.
const PAGE = 200;
const byId = (id) => document.getElementById(id);
const { rows, symbols } = JSON.parse(byId("data").textContent);
const brief = (value) => (value === null ? "-" : value === 0 ? "0" : value.toExponential(1));
const whole = (value) => (value === null ? "-" : String(value));
const columns = [
  ["Verdict", 0, (value) => `${symbols[value]} ${value}`],
  ["Case", 1, String],
  ["Check", 3, String],
  ["Framework", 15, (value) => value || "-"],
  ["Dtype", 4, String],
  ["Backend", 5, String],
  ["Error", 6, brief],
  ["Tolerance", 7, brief],
  ["Headroom", 8, (value) => (value === null ? "∞" : value < 1000 ? value.toPrecision(3) : brief(value))],
  ["Resolution", 9, brief],
  ["Rounding", 16, brief],
  ["Left out", 10, whole],
  ["Evaluations", 11, whole],
  ["Seconds", 12, (value) => (value === null ? "-" : value.toFixed(2))],
  ["Seed", 13, whole],
];
const wordsOf = (row) => [...row.slice(1, 6), row[15]].join(" ").toLowerCase();
const searchable = new Map(rows.map((row) => [row, wordsOf(row)]));
let shown = PAGE;

function add(parent, tag, text) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function draw() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const verdict = byId("verdict").value;
  const matching = rows.filter(
    (row) => (!verdict || row[0] === verdict) && words.every((w) => searchable.get(row).includes(w)),
  );
  const body = document.createDocumentFragment();
  for (const row of matching.slice(0, shown)) {
    const line = add(body, "tr", "");
    const cells = columns.map(([, k, format]) => add(line, k === 1 ? "th" : "td", format(row[k])));
    cells[0].className = row[0].split(" ")[0];
    if (row[14]) add(cells[1], "small", row[14]);
  }
  byId("rows").replaceChildren(body);
  byId("count").textContent = `${Math.min(shown, matching.length)} of ${matching.length} shown`;
  byId("more").hidden = matching.length <= shown;
}

function redraw() {
  shown = PAGE;
  draw();
}

for (const [title, k] of columns) {
  const head = add(byId("heads"), "th", "");
  add(head, "button", title).addEventListener("click", () => {
    const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of byId("heads").children) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const key = (row) => row[k] ?? Infinity;
    rows.sort((a, b) => sign * ((key(a) > key(b)) - (key(a) < key(b))));
    redraw();
  });
}
byId("filter").addEventListener("input", redraw);
byId("verdict").addEventListener("change", redraw);
byId("more").addEventListener("click", () => {
  shown += 5 * PAGE;
  draw();
});
byId("matrix")?.addEventListener("click", (event) => {
  if (event.target.tagName !== "A") return;
  byId("filter").value = event.target.textContent;
  redraw();
});
byId("which")?.addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const line of document.querySelectorAll("#recommended tbody tr")) {
    const text = [...line.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
    line.hidden = !words.every((word) => text.includes(word));
  }
});
for (const code of document.querySelectorAll(".copy")) {
  const copy = async () => {
    await navigator.clipboard.writeText(code.textContent);
    byId("copied").textContent = `Copied ${code.textContent}`;
  };
  code.addEventListener("click", copy);
  code.addEventListener("keydown", (event) => event.key === "Enter" && copy());
}
draw();
