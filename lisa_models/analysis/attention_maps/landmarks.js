"use strict";
// Rows of landmark attention, for one head. The arithmetic follows clustered.py.

const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);

function softmax(logits) {
  const top = logits.reduce((a, b) => Math.max(a, b)), powers = logits.map((logit) => Math.exp(logit - top));
  const total = powers.reduce((a, b) => a + b);
  return powers.map((power) => power / total);
}

function clusteredHead(layer, head) {
  layer.opened ??= [];
  if (layer.opened[head]) return layer.opened[head];
  const vectors = (factor) => tokensOf(layer).map((j) => columnsOf(factor, (c) => factor.at(head, j, c)));
  const patches = layer.count - layer.prefix, sizes = Array(layer.landmarks).fill(0);
  const members = new Uint16Array(bytesOf(layer.members), 2 * head * patches, patches);
  for (const m of members) sizes[m]++;
  const means = (rowOf, width) => {
    const rows = sizes.map(() => new Float64Array(width));
    members.forEach((m, patch) => addTo(rows[m], 1 / sizes[m], rowOf(layer.prefix + patch)));
    return rows;
  };
  const queries = vectors(layer.queries), keys = vectors(layer.keys), meanKeys = means((j) => keys[j], layer.keys.columns);
  const onLandmarks = (token, counts) => meanKeys.map((mean, m) => dot(queries[token], mean) + Math.log(counts[m]));
  const left = (token) => softmax(onLandmarks(token, sizes));
  const shared = (weights) => {
    const row = new Float64Array(layer.count);
    members.forEach((m, patch) => (row[layer.prefix + patch] = weights[m] / sizes[m]));
    return row;
  };
  const meanQuery = new Float64Array(layer.queries.columns);
  for (const query of queries.slice(layer.prefix)) addTo(meanQuery, 1 / patches, query);
  const preference = (token) => {
    const query = meanQuery.map((mean, c) => queries[token][c] - mean), ofMeans = meanKeys.map((mean) => dot(query, mean));
    return keys.map((key, j) => (j < layer.prefix ? 0 : (dot(query, key) - ofMeans[members[j - layer.prefix]]) / patches));
  };
  let core;
  const step = (weights) =>
    (core ??= means(left, layer.landmarks)).reduce((total, row, m) => addTo(total, weights[m], row), new Float64Array(layer.landmarks));
  return (layer.opened[head] = { queries, keys, members, sizes, onLandmarks, left, shared, step, preference });
}

/** The tokens that a patch sees exactly, prefix tokens aside. */
function windowOf(layer, token) {
  const { tile, window, grid } = layer;
  const [rows, columns] = cellOf(layer, token).map((place, axis) => {
    const first = Math.max(0, Math.min(place - (place % tile) - (window - tile) / 2, grid[axis] - window));
    return Array.from({ length: Math.min(window, grid[axis]) }, (_, i) => first + i);
  });
  return rows.flatMap((y) => columns.map((x) => layer.prefix + y * grid[1] + x));
}

function exactRow(layer, head, token) {
  const { queries, keys } = clusteredHead(layer, head);
  return Float64Array.from(softmax(keys.map((key) => dot(queries[token], key))));
}

/** What the token takes directly, and by way of the landmarks. */
function landmarkBranches(layer, head, token) {
  if (!layer.window || token < layer.prefix) return [exactRow(layer, head, token), new Float64Array(layer.count)];
  const { queries, keys, members, sizes, onLandmarks, shared, preference } = clusteredHead(layer, head);
  const near = windowOf(layer, token), seen = [...Array(layer.prefix).keys(), ...near], outside = [...sizes];
  for (const j of near) outside[members[j - layer.prefix]]--;
  const shares = softmax([...seen.map((j) => dot(queries[token], keys[j])), ...onLandmarks(token, outside)]);
  const direct = new Float64Array(layer.count);
  seen.forEach((j, place) => (direct[j] = shares[place]));
  const far = shares.slice(seen.length);
  return [direct, addTo(shared(far), layer.damping * far.reduce((a, b) => a + b), preference(token))];
}

function landmarkHop(layer, head, token, t) {
  if (t === 0) return itself(layer, token);
  const { left, shared, step } = clusteredHead(layer, head);
  let weights = left(token);
  for (let done = 1; done < t; done++) weights = step(weights);
  return shared(weights);
}

const directShare = (layer, head, token) => landmarkBranches(layer, head, token)[0].reduce((a, b) => a + b);

function landmarkMap(layer, head, token, kind, t) {
  if (kind === "hop") return landmarkHop(layer, head, token, t);
  if (kind === "exact") return exactRow(layer, head, token);
  const [direct, through] = landmarkBranches(layer, head, token);
  if (kind !== "mix") {
    const row = kind === "local" ? direct : through, total = row.reduce((a, b) => a + b) || 1;
    return row.map((weight) => weight / total);
  }
  const beta = columnsOf(layer.hop_weights, (hop) => layer.hop_weights.at(head, token, hop) - (hop === 1));
  return beta.reduce(
    (total, weight, hop) => addTo(total, layer.gain[head] * weight, landmarkHop(layer, head, token, hop)),
    addTo(direct, 1, through),
  );
}
