"use strict";
// The arithmetic follows maps.py, and the colour scales figure.py. Names reach the page only as text.

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const state = { point: data.point, layer: null, token: 0, values: [], unit: 1 };

// Reading a layer

function bytesOf(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes.buffer;
}

const HALVES = Float32Array.from({ length: 65536 }, (_, bits) => {
  const exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024;
  return (bits >> 15 ? -1 : 1) * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
});

function openLayer(index) {
  const stored = data.layers[index], windows = new Uint32Array(bytesOf(stored.windows));
  const layer = { ...stored, index, windows, count: windows.length, alpha: data.alphas[index] };
  for (const [name, { columns, scale, halves }] of Object.entries(stored.factors)) {
    const bits = new Uint16Array(bytesOf(halves));
    const at = (head, token, column) => scale * HALVES[bits[(head * layer.count + token) * columns + column]];
    layer[name] = { columns, at };
  }
  layer.side = Math.sqrt(layer.local.columns);
  return layer;
}

// Rows of one head

const tokensOf = (layer) => Array.from(layer.windows.keys());
const visibleFrom = (layer, token) => tokensOf(layer).filter((j) => layer.windows[j] === layer.windows[token]);
const cellOf = ({ prefix, grid }, token) => [Math.floor((token - prefix) / grid[1]), (token - prefix) % grid[1]];
const columnsOf = (factor, value) => Array.from({ length: factor.columns }, (_, column) => value(column));

function itself(layer, token) {
  const row = new Float64Array(layer.count);
  row[token] = 1;
  return row;
}

function addTo(total, weight, row) {
  row.forEach((value, j) => (total[j] += weight * value));
  return total;
}

function spread(layer, head, visible, weights) {
  const row = new Float64Array(layer.count);
  for (const j of visible) for (let r = 0; r < weights.length; r++) row[j] += weights[r] * layer.right.at(head, j, r);
  return row;
}

function hopRows(layer, head, token, count) {
  const visible = visibleFrom(layer, token), rows = [itself(layer, token)];
  while (rows.length < count) {
    const last = rows.at(-1), gathered = new Float64Array(layer.left.columns);
    for (const j of visible) for (let r = 0; r < gathered.length; r++) gathered[r] += last[j] * layer.left.at(head, j, r);
    rows.push(spread(layer, head, visible, gathered));
  }
  return rows;
}

function walkRow(layer, head, token) {
  const beta = columnsOf(layer.hop_weights, (t) => layer.hop_weights.at(head, token, t));
  if (layer.endless.columns) {
    const weights = columnsOf(layer.endless, (r) => layer.endless.at(head, token, r));
    return addTo(spread(layer, head, visibleFrom(layer, token), weights), beta[0], itself(layer, token));
  }
  const rows = hopRows(layer, head, token, beta.length);
  return beta.reduce((total, weight, t) => addTo(total, weight, rows[t]), new Float64Array(layer.count));
}

/** Pairs of a neighbour and its place in the neighbourhood. */
function neighbours(layer, token) {
  const reach = (layer.side - 1) / 2, [row, column] = cellOf(layer, token), [height, width] = layer.grid;
  return columnsOf(layer.local, (place) => {
    const y = row + Math.floor(place / layer.side) - reach, x = column + (place % layer.side) - reach;
    return y >= 0 && y < height && x >= 0 && x < width ? [layer.prefix + y * width + x, place] : null;
  }).filter(Boolean);
}

function localRow(layer, head, token) {
  if (token < layer.prefix) return itself(layer, token);
  const row = new Float64Array(layer.count);
  for (const [j, place] of neighbours(layer, token)) row[j] = layer.local.at(head, token, place);
  return row;
}

// Landmark attention, as in ops/landmark/reference.py

const dot = (a, b) => a.reduce((total, value, i) => total + value * b[i], 0);
const sum = (row) => row.reduce((total, value) => total + value, 0);

function softmax(logits) {
  const top = logits.reduce((a, b) => Math.max(a, b)), powers = logits.map((logit) => Math.exp(logit - top));
  const total = sum(powers);
  return powers.map((power) => power / total);
}

/** What the token takes directly, and by way of the landmarks. Without a plan, that is exact softmax. */
function landmarkBranches(layer, head, token, plan = layer.plans[head]) {
  const vector = (factor, j) => columnsOf(factor, (column) => factor.at(head, j, column));
  const query = vector(layer.queries, token), keys = tokensOf(layer).map((j) => vector(layer.keys, j));
  const logits = keys.map((key) => dot(query, key)), far = new Set();
  if (plan && !plan.exactQueries.includes(token)) {
    const [groups, clusters] = [plan.groups, plan.clusters].map((text) => new Uint16Array(bytesOf(text)));
    const group = tokensOf(layer).filter((j) => groups[j] === groups[token]), centre = query.map(() => 0);
    for (const j of group) addTo(centre, 1 / group.length, vector(layer.queries, j));
    const scores = keys.map((key) => dot(centre, key)), members = [];
    for (const j of tokensOf(layer).sort((a, b) => scores[b] - scores[a]).slice(plan.exactKeys)) {
      far.add(j);
      (members[clusters[j]] ??= []).push(j);
    }
    members.forEach((cluster) => {
      // (query − centre) · landmark, which each of the landmark's keys adds to its score
      const shift = dot(softmax(cluster.map((j) => scores[j])), cluster.map((j) => logits[j] - scores[j]));
      for (const j of cluster) logits[j] = scores[j] + shift;
    });
  }
  const row = softmax(logits);
  return [false, true].map((isFar) => row.map((weight, j) => (far.has(j) === isFar ? weight : 0)));
}

function landmarkMap(layer, head, token, kind) {
  if (kind === "exact") return landmarkBranches(layer, head, token, null)[0];
  const [direct, through] = landmarkBranches(layer, head, token);
  if (kind !== "mix") return kind === "local" ? direct : through;
  const gain = layer.gain[head], mix = addTo(direct, 1, through);
  return gain ? addTo(addTo(mix, gain, walkRow(layer, head, token)), -gain, hopRows(layer, head, token, 2)[1]) : mix;
}

function mapOf(layer, head, token, kind, t) {
  if (kind === "gate") return tokensOf(layer).map((j) => layer.hop_weights.at(head, j, t));
  if (kind === "hop") return hopRows(layer, head, token, t + 1)[t];
  if (layer.plans) return landmarkMap(layer, head, token, kind);
  if (kind === "local") return localRow(layer, head, token);
  const walk = walkRow(layer, head, token);
  return kind === "walk" ? walk : addTo(walk.map((w) => (1 - layer.alpha) * w), layer.alpha, localRow(layer, head, token));
}

// Drawing

function chosenHeads() {
  const head = element("head").value;
  return head === "mean" ? [...Array(state.layer.heads).keys()] : [Number(head)];
}

const overHeads = (value) => sum(chosenHeads().map((head) => value(head))) / chosenHeads().length;

const inUnits = (value) => Number((value * state.unit).toPrecision(3));

function tokenAt([x, y]) {
  const { prefix, grid } = state.layer, [width, height] = data.imageSize;
  const cell = (at, side, cells) => Math.max(0, Math.min(cells - 1, Math.floor((at * cells) / side)));
  return prefix + cell(y, height, grid[0]) * grid[1] + cell(x, width, grid[1]);
}

function colourRange(kind) {
  const { layer, token, values } = state;
  let spanned = (kind === "gate" ? tokensOf(layer) : visibleFrom(layer, token)).filter((j) => j >= layer.prefix);
  if (!layer.plans && (kind === "mix" || kind === "walk")) {
    // The token and its neighbours outweigh the others many times over, and would leave them all black.
    const near = new Set(kind === "mix" && token >= layer.prefix ? neighbours(layer, token).map(([j]) => j) : []);
    const distant = spanned.filter((j) => j !== token && !near.has(j));
    if (distant.some((j) => values[j] > 0)) spanned = distant;
  }
  const ranked = Float64Array.from(spanned, (j) => values[j]).filter(Boolean).sort();
  const high = ranked.at(-1 - Math.floor(data.outliers * ranked.length)) ?? 1;
  return [spanned.reduce((least, j) => Math.min(least, Math.max(0, values[j])), (1 - data.minSpan) * high), high];
}

function drawMap(kind) {
  const { layer, token, values } = state, [height, width] = layer.grid, [low, high] = colourRange(kind);
  const heat = Object.assign(element("heat"), { width, height }), picture = new ImageData(width, height);
  values.slice(layer.prefix).forEach((value, j) => {
    const level = Math.round(255 * Math.max(0, Math.min(1, (value - low) / (high - low))));
    picture.data.set([...data.colours[level], value > 0 ? 255 : 0], 4 * j);
  });
  heat.getContext("2d").putImageData(picture, 0, 0);

  const isShare = kind === "gate" || (kind === "local" && !layer.plans);
  state.unit = isShare ? 1 : visibleFrom(layer, token).length;
  element("low").textContent = inUnits(low);
  element("high").textContent = inUnits(high) + (values.slice(layer.prefix).some((v) => v > high) ? "+" : "");
  element("unit").textContent = isShare ? "" : "times an even spread";
  const [row, column] = cellOf(layer, token), percent = (cells, side) => `${(100 * cells) / side}%`;
  element("mark").hidden = token < layer.prefix;
  Object.assign(element("mark").style, {
    left: percent(column, width), top: percent(row, height), width: percent(1, width), height: percent(1, height),
  });
}

function describe(kind) {
  const { layer, token, values } = state, [row, column] = cellOf(layer, token);
  const beta = columnsOf(layer.hop_weights, (t) => overHeads((head) => layer.hop_weights.at(head, token, t)));
  const onPrefix = sum(values.slice(0, layer.prefix));
  const listed = beta.slice(0, layer.hops).map((weight) => weight.toFixed(2)).join(", ");
  element("status").textContent = [
    token < layer.prefix ? "The first prefix token." : `Row ${row}, column ${column} of ${layer.grid.join(" × ")}.`,
    `α = ${(layer.plans ? overHeads((head) => sum(landmarkBranches(layer, head, token)[0])) : layer.alpha).toFixed(2)}.`,
    beta.length ? `Hop weights: ${listed}${beta.length > layer.hops ? ", …" : "."}` : "",
    layer.prefix && kind !== "gate" ? `${(100 * onPrefix).toFixed(1)}% goes to prefix tokens.` : "",
  ].join(" ");
}

/** Clears a plot with a y axis from 0 to 1, and returns the means to fill it. */
function chart(id, slots, label) {
  const svg = element(id), x = (slot) => 30 + (265 * (slot + 0.5)) / slots, y = (value) => 105 - 95 * value;
  const add = (tag, attributes, text = "") => {
    const node = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
  };
  svg.replaceChildren();
  for (const tick of [0, 0.5, 1]) {
    add("line", { x1: 30, x2: 295, y1: y(tick), y2: y(tick), stroke: "#ddd" });
    add("text", { x: 25, y: y(tick) + 4, "text-anchor": "end" }, tick);
  }
  for (let slot = 0; slot < slots; slot += Math.ceil(slots / 12)) add("text", { x: x(slot), y: 118, "text-anchor": "middle" }, slot);
  add("text", { x: 162, y: 132, "text-anchor": "middle" }, label);
  return { add, x, y };
}

function drawPlots() {
  const { index, similarity, mixedSimilarity } = state.layer, slots = Math.max(...Object.keys(data.alphas)) + 1;
  const bars = chart("alphas", slots, "layer"), width = 200 / slots;
  for (const [layer, alpha] of Object.entries(data.alphas)) {
    const fill = layer === index ? "#e69f00" : "#0072b2";
    bars.add("rect", { x: bars.x(Number(layer)) - width / 2, y: bars.y(alpha), width, height: bars.y(0) - bars.y(alpha), fill });
  }
  const lines = chart("smoothing", similarity[0].length, "hops");
  const line = (value, style) => {
    lines.add("polyline", { points: similarity[0].map((_, t) => [lines.x(t), lines.y(value(t))]).join(" "), ...style });
  };
  for (const curve of similarity) line((t) => curve[t], { stroke: "#ccc" });
  line((t) => overHeads((head) => similarity[head][t]), { stroke: "#0072b2", "stroke-width": 2 });
  line(() => overHeads((head) => mixedSimilarity[head]), { stroke: "#e69f00", "stroke-dasharray": "5 3" });
}

function draw() {
  const { layer } = state, [kind, t] = element("map").value.split(" "), heads = chosenHeads();
  state.token = state.point ? tokenAt(state.point) : 0;
  state.values = new Float64Array(layer.count);
  for (const head of heads) addTo(state.values, 1 / heads.length, mapOf(layer, head, state.token, kind, Number(t)));
  element("pointed").textContent = "\u00a0";
  drawMap(kind);
  describe(kind);
  drawPlots();
}

// Controls

/** Fills a menu with pairs of a value and its label. The choice stays where the new menu has it. */
function offer(id, options, choice = element(id).value) {
  element(id).replaceChildren(...options.map(([value, label]) => new Option(label, value, false, `${value}` === `${choice}`)));
}

function changeLayer(head) {
  const layer = (state.layer = openLayer(element("layer").value)), weighted = layer.hop_weights.columns;
  const upTo = (count, option) => Array.from({ length: count }, (_, i) => option(i));
  offer("head", [["mean", "mean"], ...upTo(layer.heads, (i) => [i, i])], head);
  offer("map", [
    ["mix", "the mix"],
    ...(weighted && !layer.plans ? [["walk", "global branch"]] : []),
    ...(layer.side ? [["local", "local branch"]] : []),
    ...(layer.plans?.some(Boolean) ? [["local", "its exact keys"], ["walk", "through the landmarks"]] : []),
    ...(layer.plans ? [["exact", "exact softmax"]] : []),
    ...upTo(layer.hops, (t) => [`hop ${t}`, `hop ${t}${t < weighted ? "" : " (not used by the layer)"}`]),
    ...upTo(Math.min(layer.hops, weighted), (t) => [`gate ${t}`, `each patch's weight for hop ${t}`]),
  ]);
  element("prefix").hidden = !layer.prefix;
  draw();
}

function pointOf(event) {
  const box = element("photo").getBoundingClientRect(), [width, height] = data.imageSize;
  return [((event.clientX - box.left) / box.width) * width, ((event.clientY - box.top) / box.height) * height];
}

function pick(point) {
  state.point = point;
  draw();
}

element("stage").onclick = (event) => pick(pointOf(event));
element("stage").onmousemove = (event) => {
  const token = tokenAt(pointOf(event)), [row, column] = cellOf(state.layer, token);
  element("pointed").textContent = `Under the pointer, row ${row}, column ${column}: ${inUnits(state.values[token])}`;
};
element("stage").onkeydown = (event) => {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step) return;
  event.preventDefault();
  const { grid, prefix } = state.layer, [row, column] = cellOf(state.layer, Math.max(state.token, prefix));
  pick([((column + step[1] + 0.5) / grid[1]) * data.imageSize[0], ((row + step[0] + 0.5) / grid[0]) * data.imageSize[1]]);
};
element("prefix").onclick = () => pick(null);
element("layer").onchange = () => changeLayer();
element("head").onchange = element("map").onchange = draw;

document.title = element("title").textContent = data.title;
element("photo").src = element("original").src = data.photo;
element("stage").style.maxWidth = `${(72 * data.imageSize[0]) / data.imageSize[1]}vh`; // a tall one fits the screen
element("heat").style.opacity = data.opacity;
element("bar").style.background = `linear-gradient(to right, ${data.colours.map((colour) => `rgb(${colour})`)})`;
offer("layer", Object.entries(data.layers).map(([index, { name }]) => [index, `${index}: ${name}`]), data.layer);
changeLayer(data.head ?? "mean");
