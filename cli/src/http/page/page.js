// Names and keys are users' text. They only ever become text nodes, through append().

const REFRESH_MS = 2000;
const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (value) => `${Math.round(100 * value)}%`;
const state = (word) => html("span", { class: word }, word);
const gauge = (used, capacity) =>
  html("span", {}, html("meter", { value: used, max: capacity }), `${size(used)} of ${size(capacity)}`);

function table(id, heading, rows, note) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const drawn = html("table", {}, ...(note ? [html("caption", {}, note)] : []));
  if (rows.length) drawn.append(html("thead", {}, row("th", heading)), html("tbody", {}));
  for (const cells of rows) drawn.lastChild.append(row("td", cells));
  // Redrawing the same would take away what the reader has selected.
  if (drawn.innerHTML !== byId(id).innerHTML) byId(id).replaceChildren(...drawn.children);
}

// Each line is [name, value between two samples]. A value that is not a number leaves a gap.
function chart(id, history, lines, label, fixedTop) {
  const [width, height, left, bottom] = [560, 170, 86, 146];
  const steps = history.slice(1).map((sample, index) => (field) => sample[field] - history[index][field]);
  const series = lines.map(([, value]) => steps.map(value));
  const top = fixedTop ?? 2 ** Math.ceil(Math.log2(Math.max(1024, ...series.flat())));
  const end = history.at(-1)?.millis ?? 0;
  const span = Math.ceil(Math.max(end - (history[0]?.millis ?? 0), 1) / 60_000) * 60_000;
  const x = (index) => width - 2 - ((end - history[index + 1].millis) / span) * (width - 2 - left);
  const y = (value) => bottom - (value / top) * (bottom - 10);

  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${id} over time` });
  for (const level of [0, top / 2, top]) {
    picture.append(
      svg("line", { x1: left, x2: width, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, label(level)),
    );
  }
  picture.append(
    svg("text", { x: left, y: height - 6 }, `${span / 60_000} min ago`),
    svg("text", { x: width, y: height - 6, "text-anchor": "end" }, "now"),
  );
  const legend = series.map((values, line) => {
    const point = (value, index) => `${Number.isFinite(values[index - 1]) ? "L" : "M"}${x(index)},${y(value)}h0`;
    const path = values.map((value, index) => (Number.isFinite(value) ? point(value, index) : "")).join("");
    const [colour, last] = [["first", "second"][line], values.at(-1)];
    picture.append(svg("path", { class: colour, d: path }));
    return html("span", { class: colour }, `${lines[line][0]}: ${Number.isFinite(last) ? label(last) : "idle"}`);
  });
  byId(id).replaceChildren(picture, html("figcaption", {}, ...legend));
}

async function ask(route, parameters) {
  const url = new URL(`page/${route}?${new URLSearchParams(parameters)}`, location.origin + location.pathname);
  const answer = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(10_000) });
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}

function drawMembers({ masters, nodes, away_nodes, away_disks, namespaces, objects }) {
  const sum = (field) => nodes.reduce((total, node) => total + node[field], 0);
  byId("summary").textContent =
    `${count(objects, "key")} · ${size(sum("used"))} of ${size(sum("capacity"))} on ${count(nodes.length, "node")}`;
  table("masters", ["Address", "Role", "Id"], masters.map((it) => [it.address, state(it.role), it.id]));
  const disk = (it, word) => [it.name, "", "", "disk", state(word), gauge(it.used, it.capacity)];
  const rows = nodes.flatMap((it) => [
    [it.name, it.address, it.domain, it.tier, state(it.state), gauge(it.used, it.capacity)],
    ...(it.disk ? [disk(it.disk, it.state)] : []),
  ]);
  rows.push(...away_nodes.map((it) => [it.name, it.address, "", "", state("away"), size(it.capacity)]));
  rows.push(...away_disks.map((it) => disk(it, "away")));
  table("nodes", ["Name", "Address", "Domain", "Tier", "State", "Fill"], rows, rows.length ? "" : "No node has joined.");
  const used = (it) => (it.quota === null ? size(it.used) : gauge(it.used, it.quota));
  const spaces = namespaces.map((it) => [it.name, it.objects.toLocaleString("en"), used(it)]);
  table("namespaces", ["Name", "Keys", "Used"], spaces, spaces.length ? "" : "Nothing is stored.");
  const offered = new Set([...byId("namespace").options].map((option) => option.value));
  for (const { name } of namespaces) if (!offered.has(name)) byId("namespace").add(new Option(name, name));
}

function drawEngines(models) {
  const rows = models.map(({ model, counts }) => {
    const of = (name) => counts[name] ?? 0;
    const number = (name) => of(name).toLocaleString("en");
    const asked = of("hit_tokens") + of("missed_tokens");
    const mean = (call) => (of(`${call}s`) ? `${(of(`${call}_microseconds`) / of(`${call}s`) / 1000).toFixed(1)} ms` : "");
    const failures = of("failed_lookups") + of("failed_loads") + of("failed_saves");
    return [
      model, number("engines"), number("hit_tokens"), number("missed_tokens"),
      asked ? `${Math.round((100 * of("hit_tokens")) / asked)}%` : "",
      size(of("loaded_bytes")), size(of("saved_bytes")), mean("lookup"), mean("load"), mean("save"),
      failures.toLocaleString("en"),
    ];
  });
  const heading = [
    "Model", "Engines", "Tokens hit", "Tokens missed", "Hit ratio", "Loaded", "Saved", "Lookup", "Load", "Save", "Failures",
  ];
  table("engines", heading, rows, rows.length ? "Totals of the running engines, and mean times." : "No engine is connected.");
}

// Each point is { factor, name, ratio }. The factors double, so they are evenly spaced.
function drawCurve(namespace, points, capacity) {
  const [width, height, left, bottom] = [560, 200, 48, 160];
  const x = (index) => left + ((index + 0.5) / points.length) * (width - left);
  const y = (ratio) => bottom - ratio * (bottom - 24);
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "hit ratio by capacity" });
  for (const level of [0, 0.5, 1]) {
    picture.append(
      svg("line", { x1: left, x2: width, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, percent(level)),
    );
  }
  const path = points.map(({ ratio }, index) => `${index ? "L" : "M"}${x(index)},${y(ratio)}`).join("");
  picture.append(svg("path", { class: "first", d: path }));
  points.forEach(({ factor, name, ratio }, index) => {
    const centred = { x: x(index), "text-anchor": "middle" };
    picture.append(
      svg("circle", { class: factor === 1 ? "first counted" : "first", cx: x(index), cy: y(ratio), r: 4 }),
      svg("text", { ...centred, y: y(ratio) - 10, class: "value" }, percent(ratio)),
      svg("text", { ...centred, y: bottom + 18 }, name),
      svg("text", { ...centred, y: bottom + 34 }, size(factor * capacity)),
    );
  });
  byId("curve").replaceChildren(picture, html("figcaption", {}, html("span", { class: "first" }, namespace)));
}

// The chart is of the namespace that is chosen below, or else of the first.
function drawSizing({ factors, curves }, { nodes }, chosen) {
  const rows = curves.map(({ namespace, today, predicted }) => {
    const points = factors.map((factor, index) => ({ factor, name: `${factor}×`, ratio: predicted[index] }));
    points.push({ factor: 1, name: "Today", ratio: today });
    return { namespace: namespace || "default", points: points.sort((a, b) => a.factor - b.factor) };
  });
  const shown = rows.find((it) => it.namespace === chosen) ?? rows[0];
  if (!shown) {
    byId("curve").replaceChildren();
    return table("sizing", [], [], "A prediction needs more lookups, and eviction must be on.");
  }
  const serving = nodes.filter((node) => node.state !== "draining");
  const capacity = serving.reduce((total, node) => total + node.capacity + (node.disk?.capacity ?? 0), 0);
  drawCurve(shown.namespace, shown.points, capacity);
  table(
    "sizing",
    ["Namespace", ...shown.points.map((it) => it.name)],
    rows.map((it) => [it.namespace, ...it.points.map(({ ratio }) => percent(ratio))]),
    "Predicted from the last hours' lookups, if memory, disks and quotas all grew or shrank alike.",
  );
}

async function refresh() {
  const namespace = byId("namespace").value;
  try {
    const { release, status, history, engines, versions, sizing } = await ask("overview", { namespace });
    byId("release").textContent = release;
    byId("trouble").hidden = true;
    drawMembers(status);
    drawEngines(engines);
    drawSizing(sizing, status, namespace);
    const ratio = (good, bad) => (grown) => grown(good) / (grown(good) + grown(bad));
    chart("hits", history, [["get", ratio("hits", "misses")], ["exists", ratio("found", "absent")]], percent, 1);
    const rate = (field) => (grown) => (1000 * grown(field)) / grown("millis");
    const perSecond = (value) => `${size(value)}/s`;
    chart("throughput", history, [["read", rate("bytes_read")], ["written", rate("bytes_written")]], perSecond);
    if (namespace !== byId("namespace").value) return;
    const rows = versions.map((it) => [it.model, it.step, it.tensors, size(it.bytes)]);
    table("versions", ["Model", "Step", "Tensors", "Size"], rows, rows.length ? "" : "No model is published here.");
  } catch (error) {
    byId("trouble").textContent = `What is shown may be out of date: ${error.message}`;
    byId("trouble").hidden = false;
  }
}

let searches = 0;
async function search() {
  const number = ++searches;
  const asked = ask("keys", { namespace: byId("namespace").value, prefix: byId("prefix").value });
  const { keys, truncated, failure } = await asked.catch((error) => ({ keys: [], failure: error.message }));
  if (number !== searches) return;
  const rows = keys.map((it) => [
    it.key, size(it.size) + (it.complete ? "" : " so far"), it.replicas, it.tiers.join(", "), it.pin,
  ]);
  const note = truncated ? `These are the first ${keys.length}.` : keys.length ? "" : "No key matches.";
  table("keys", ["Key", "Size", "Replicas", "Tiers", "Pin"], rows, failure ?? note);
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  search();
});
byId("namespace").addEventListener("change", () => Promise.all([search(), refresh()]));
search();
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
