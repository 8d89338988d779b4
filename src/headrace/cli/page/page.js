"use strict";
// Every name comes from the model, so it only ever goes into the page as text.
const model = JSON.parse(document.getElementById("data").textContent);
const { nodes, kernels } = model;
const BOX = { width: 190, height: 40, gapX: 18, gapY: 26 };
const LISTED = 200;
const FATES = {
  compiled: "Compiled.",
  fused: "Compiled, and fused with other nodes into one kernel.",
  folded: "Depends on constants and weights alone, so it is worked out ahead of the call.",
  host: "Runs on the host",
  input: "An input.",
  other: "Only orders other nodes, or did not run in this call.",
};

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const totalSeconds = kernels.reduce((sum, kernel) => sum + kernel.seconds, 0);
let selected = new Set();

function duration(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

function add(parent, tag, text = "", attributes = {}) {
  const isDrawn = tag === "svg" || parent instanceof SVGElement;
  const space = isDrawn ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = parent.appendChild(document.createElementNS(space, tag));
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function scopesOf(name) {
  return [...name.matchAll(/\//g)].map((slash) => name.slice(0, slash.index + 1));
}

for (const node of nodes) Object.assign(node, { kernels: [], seconds: 0, scopes: scopesOf(node.name) });
for (const kernel of kernels) {
  for (const node of (kernel.nodes = kernel.nodes.map((position) => nodes[position]))) {
    node.kernels.push(kernel);
    node.seconds += kernel.seconds / kernel.nodes.length;
    if (node.fate === "compiled" && kernel.nodes.length > 1) node.fate = "fused";
  }
}

// The graph

class FunctionView {
  constructor(name, members, isFirst) {
    this.members = members;
    this.open = new Set();
    this.details = add(byId("functions"), "details");
    add(this.details, "summary", `${name} · ${counted(members.length, "node")}`);
    this.chips = add(this.details, "div", "", { class: "open-scopes" });
    this.svg = add(this.details, "svg");
    this.details.addEventListener("toggle", () => this.draw());
    this.openUntilInformative();
    this.details.open = isFirst;
  }

  // A picture of one box says nothing, so the largest scope opens until there are some.
  openUntilInformative() {
    for (;;) {
      const boxes = this.boxes();
      const scopes = boxes.filter((box) => box.scope).sort((a, b) => b.members.length - a.members.length);
      if (boxes.length >= 10 || !scopes.length) return;
      this.open.add(scopes[0].scope);
    }
  }

  boxes() {
    const shown = this.members.filter((node) => node.fate !== "folded" || byId("weights").checked);
    const groups = groupBy(shown, (node) => node.scopes.find((scope) => !this.open.has(scope)) ?? node);
    return [...groups].map(([key, members]) => ({ members, scope: members.length > 1 ? key : null }));
  }

  draw() {
    this.svg.replaceChildren();
    this.chips.replaceChildren();
    if (!this.details.open) return;
    for (const scope of [...this.open].sort().slice(0, 24)) {
      add(this.chips, "button", `− ${shortened(scope, 40)}`, { title: `Close ${scope}` }).onclick = () => {
        for (const inner of this.open) if (inner.startsWith(scope)) this.open.delete(inner);
        this.draw();
      };
    }
    const boxes = this.boxes();
    const edges = connect(boxes);
    const { width, height } = layOut(boxes);
    this.svg.setAttribute("width", width);
    this.svg.setAttribute("height", height);
    for (const edge of edges) drawEdge(this.svg, edge);
    for (const box of boxes) this.drawBox(box);
  }

  drawBox({ members, scope, x, y }) {
    const [first] = members;
    const hosts = members.some((node) => node.fate === "host");
    const classes = scope ? ["scope", hosts ? "host" : ""] : ["node", first.fate];
    if (members.some((node) => selected.has(node))) classes.push("selected");
    const transform = `translate(${x} ${y})`;
    const group = add(this.svg, "g", "", { class: classes.join(" "), transform, tabindex: 0, role: "button" });
    const seconds = members.reduce((sum, node) => sum + node.seconds, 0);
    const detail = scope ? counted(members.length, "node") : shortened(first.op, 19);
    add(group, "title", scope ?? first.name);
    add(group, "rect", "", { width: BOX.width, height: BOX.height, rx: scope ? 10 : 3 });
    add(group, "text", scope ? `+ ${shortened(scope, 24)}` : shortened(first.name, 26), { x: BOX.width / 2, y: 17 });
    add(group, "text", seconds ? `${detail} · ${duration(seconds)}` : detail, { x: BOX.width / 2, y: 32, class: "quiet" });
    group.onclick = () => {
      if (!scope) return select(members);
      this.open.add(scope);
      this.draw();
    };
    group.onkeydown = (event) => event.key === "Enter" && group.onclick();
  }
}

function shortened(text, length) {
  return text.length > length ? `…${text.slice(1 - length)}` : text;
}

function connect(boxes) {
  const boxOf = new Map(boxes.flatMap((box) => box.members.map((node) => [node, box])));
  const edges = [];
  for (const to of boxes) {
    const sources = new Map();
    for (const kind of ["controls", "inputs"]) {
      for (const position of to.members.flatMap((node) => node[kind])) {
        const from = boxOf.get(nodes[position]);
        if (from && from !== to) sources.set(from, kind === "controls");
      }
    }
    to.sources = [...sources.keys()];
    for (const [from, isControl] of sources) edges.push({ from, to, isControl });
  }
  return edges;
}

// Each box goes one row below its lowest source. Scopes may form cycles, whose edges then go up.
function layOut(boxes) {
  for (const box of boxes) {
    box.row = box.sources.reduce((row, source) => Math.max(row, (source.row ?? -1) + 1), 0);
  }
  const firstUse = new Map();
  for (const box of boxes) {
    for (const source of box.sources) firstUse.set(source, Math.min(firstUse.get(source) ?? Infinity, box.row));
  }
  for (const box of boxes) if (!box.sources.length) box.row = Math.max(0, (firstUse.get(box) ?? 1) - 1);

  const rows = [...groupBy(boxes, (box) => box.row)].sort((a, b) => a[0] - b[0]).map(([, row]) => row);
  const step = BOX.width + BOX.gapX;
  const columns = rows.reduce((most, row) => Math.max(most, row.length), 0);
  rows.forEach((row, index) => {
    for (const box of row) {
      const placed = box.sources.filter((source) => source.x !== undefined);
      box.pull = placed.length ? placed.reduce((sum, source) => sum + source.x, 0) / placed.length : 1e9;
    }
    row.sort((a, b) => a.pull - b.pull).forEach((box, column) => {
      box.x = 50 + ((columns - row.length) / 2 + column) * step;
      box.y = 4 + index * (BOX.height + BOX.gapY);
    });
  });
  return { width: columns * step + 100, height: rows.length * (BOX.height + BOX.gapY) };
}

function drawEdge(svg, { from, to, isControl }) {
  const [x0, y0, x1, y1] = [from.x + BOX.width / 2, from.y + BOX.height, to.x + BOX.width / 2, to.y];
  // An edge that skips a row swings out, or the boxes on its way would hide it.
  const isHidden = y1 - y0 !== BOX.gapY && Math.abs(x1 - x0) < BOX.width;
  const swing = isHidden ? BOX.width * 0.85 : 0;
  const d = `M${x0} ${y0}C${x0 + swing} ${y0 + 16} ${x1 + swing} ${y1 - 16} ${x1} ${y1}`;
  add(svg, "path", "", { d, class: isControl ? "control" : "" });
}

const membersOf = groupBy(nodes, (node) => node.function);
const views = model.functions.map((name, i) => new FunctionView(name, membersOf.get(i) ?? [], i === 0));
const drawAll = () => views.forEach((view) => view.draw());

// The side panel

function select(chosen) {
  selected = new Set(chosen);
  for (const node of chosen) {
    const view = views[node.function];
    view.details.open = true;
    node.scopes.forEach((scope) => view.open.add(scope));
    if (node.fate === "folded") byId("weights").checked = true;
  }
  drawAll();
  document.querySelector("svg .selected")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  describe(chosen[0]);
}

function describe(node) {
  const panel = byId("selection");
  panel.replaceChildren();
  add(add(panel, "p"), "strong", node.name);
  add(panel, "p", `${node.op} in ${model.functions[node.function]}`, { class: "quiet" });
  add(panel, "p", FATES[node.fate] + (node.reason ? `, because ${node.reason}.` : ""));
  node.kernels.forEach((kernel) => addKernel(panel, kernel));
  if (node.inputs.length) add(panel, "p", "Inputs", { class: "quiet" });
  addLinks(panel, node.inputs.map((position) => nodes[position]));
}

function addLinks(parent, listed) {
  for (const node of listed.slice(0, LISTED)) {
    add(parent, "button", `${node.name} (${node.op})`, { class: "link" }).onclick = () => select([node]);
  }
  if (listed.length > LISTED) add(parent, "p", `and ${listed.length - LISTED} more`, { class: "quiet" });
}

function addKernel(parent, kernel) {
  const share = kernel.seconds / (totalSeconds || 1);
  const rate = kernel.flops && kernel.seconds ? ` · ${(kernel.flops / kernel.seconds / 1e9).toFixed(1)} GFLOP/s` : "";
  const block = add(parent, "div", "", { class: "kernel" });
  add(block, "meter", "", { value: share });
  add(block, "strong", `${duration(kernel.seconds)} · ${Math.round(100 * share)}%`);
  add(block, "span", `${rate} · ${kernel.kind}`, { class: "quiet" });
  if (kernel.nodes.length <= 4) return addLinks(block, kernel.nodes);
  const details = add(block, "details");
  add(details, "summary", `${kernel.nodes[0].name} and ${kernel.nodes.length - 1} more`);
  addLinks(details, kernel.nodes);
}

function addGroups(parent, groups, label) {
  if (!groups.size) add(parent, "p", "Nothing.", { class: "quiet" });
  for (const [key, members] of groups) {
    const details = add(parent, "details");
    add(details, "summary", label(key, members.length));
    addLinks(details, members);
  }
}

const withFate = (...fates) => nodes.filter((node) => fates.includes(node.fate));
document.title = byId("title").textContent = model.title;
byId("note").textContent = model.note;
byId("summary").textContent = [
  `${counted(withFate("compiled", "fused").length, "node")} compiled (${withFate("fused").length} fused)`,
  `${withFate("folded").length} folded`,
  `${withFate("host").length} on the host`,
  ...(kernels.length ? [`${duration(totalSeconds)} in ${counted(kernels.length, "kernel")}`] : []),
].join(" · ");
for (const fate of ["compiled", "fused", "folded", "host"]) add(byId("legend"), "span", fate, { class: fate });

if (!kernels.length) add(byId("kernels"), "p", "No kernel was timed.", { class: "quiet" });
kernels.slice(0, 8).forEach((kernel) => addKernel(byId("kernels"), kernel));
if (kernels.length > 8) {
  const rest = add(byId("kernels"), "details");
  add(rest, "summary", `and ${kernels.length - 8} more`);
  kernels.slice(8).forEach((kernel) => addKernel(rest, kernel));
}
addGroups(byId("host"), groupBy(withFate("host"), (node) => node.reason), (why, n) => `${counted(n, "node")}, because ${why}`);
addGroups(byId("folded"), groupBy(withFate("folded"), (node) => node.op), (op, n) => `${n} ${op}`);

byId("weights").onchange = drawAll;
byId("collapse").onclick = () => {
  views.forEach((view) => view.open.clear());
  drawAll();
};
byId("expand").onclick = () => {
  for (const node of nodes) node.scopes.forEach((scope) => views[node.function].open.add(scope));
  drawAll();
};
byId("search").onchange = ({ target }) => {
  const wanted = target.value.toLowerCase();
  const found = nodes.filter((node) => node.name.toLowerCase().includes(wanted));
  if (!found.length) byId("selection").textContent = "No node has such a name.";
  else if (wanted) select(found.slice(0, LISTED));
};
drawAll();
