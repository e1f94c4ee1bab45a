// The marks of a picture, as drawing/pointing.py describes them. A spot is {mark, index}.

const OPENS = 2; // of a spot's uses; 1 only has a read-out, and 0 is not in view
const REACH = 12; // pixels from a point or a curve at which the pointer finds it
const NUMBER_TYPES = {
  uint8: Uint8Array,
  uint16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
};

function readMarks(described, buffers) {
  const read = (column) => {
    if (Array.isArray(column)) return column;
    const { buffer, byteOffset, byteLength } = buffers[column.buffer];
    return new NUMBER_TYPES[column.type](buffer.slice(byteOffset, byteOffset + byteLength));
  };
  const marks = described.map((mark, number) => ({
    ...mark,
    number,
    places: read(mark.places),
    uses: read(mark.uses),
    sizes: read(mark.sizes),
    lines: mark.lines.map(({ name, values }) => ({ name, values: read(values) })),
  }));
  return marks.filter(({ uses }) => uses.some(Boolean));
}

function opens(spot) {
  return spot?.mark.uses[spot.index] === OPENS;
}

// Its left, top, right and bottom, in shares of the picture.
function boxOf({ mark: { shape, places, columns, uses }, index }) {
  if (shape === "boxes") return [...places.subarray(4 * index, 4 * index + 4)];
  if (shape !== "cells") return [0, 1, 0, 1].map((axis) => places[2 * index + axis]);
  const [left, top, right, bottom] = places;
  const [width, height] = [(right - left) / columns, (bottom - top) / (uses.length / columns)];
  const [x, y] = [left + width * (index % columns), top + height * Math.floor(index / columns)];
  return [x, y, x + width, y + height];
}

function readOut({ mark, index }) {
  const lines = mark.lines.map(({ name, values }) => [name, valueText(values[index])]);
  const filled = lines.filter(([, text]) => text);
  return [mark.label, ...filled.map(([name, text]) => (name ? `${name}: ${text}` : text))];
}

function valueText(value) {
  if (typeof value === "string") return value;
  const isWhole = Number.isSafeInteger(value);
  const text = String(isWhole ? value : Number(value.toPrecision(5)));
  return text.replace("Infinity", "∞").replaceAll("-", "−");
}

// The spot at these shares of a picture of this size. One that opens comes before any other.
function spotAt(marks, x, y, size) {
  const found = marks.map((mark) => {
    const find = { cells: cellAt, boxes: boxAt }[mark.shape] ?? pointNear;
    return { mark, distance: REACH, ...find(mark, x, y, size) };
  });
  const seen = found.filter(({ mark, index }) => mark.uses[index]);
  return seen.sort((a, b) => opens(b) - opens(a) || a.distance - b.distance)[0] ?? null;
}

function cellAt({ places: [left, top, right, bottom], columns, uses }, x, y) {
  const column = Math.floor((columns * (x - left)) / (right - left));
  const row = Math.floor(((uses.length / columns) * (y - top)) / (bottom - top));
  return { index: column >= 0 && column < columns ? row * columns + column : -1 };
}

function boxAt(mark, x, y) {
  const holds = ([left, top, right, bottom]) => left <= x && x < right && top <= y && y < bottom;
  return { index: mark.uses.findIndex((_, index) => holds(boxOf({ mark, index }))) };
}

// Between two points of a curve, it is the nearer one.
function pointNear({ shape, places, uses }, x, y, { width, height }) {
  const offset = (at) => [(places[2 * at] - x) * width, (places[2 * at + 1] - y) * height];
  let best = { index: -1, distance: REACH };
  uses.forEach((use, at) => {
    if (!use) return;
    const [u, v] = offset(at);
    const [nextU, nextV] = shape === "curve" && uses[at + 1] ? offset(at + 1) : [u, v];
    const [du, dv] = [nextU - u, nextV - v];
    const along = Math.min(1, Math.max(0, -(u * du + v * dv) / (du * du + dv * dv) || 0));
    const distance = Math.hypot(u + along * du, v + along * dv);
    if (distance < best.distance) best = { index: at + Math.round(along), distance };
  });
  return best;
}

// Where a key leads from a spot, or undefined if it is not a key that moves.
function spotAfter(marks, spot, key, stride) {
  const { mark, index } = spot ?? { mark: marks[0], index: -1 };
  const inView = [...mark.uses.keys()].filter((at) => mark.uses[at]);
  const within = (at) => (at === undefined ? undefined : { mark, index: at });
  const beside = (step) => {
    const other = marks.at((marks.indexOf(mark) + step) % marks.length);
    return { mark: other, index: other.uses.findIndex(Boolean) };
  };
  const along = (places, step) => {
    const at = places.indexOf(index);
    const to = Math.min(places.length - 1, Math.max(0, at + step * stride));
    return to === at ? undefined : within(places[to]);
  };
  const vertical = (step) => {
    const column = inView.filter((at) => (at - index) % mark.columns === 0);
    return (mark.columns && along(column, step)) || beside(step);
  };
  const extreme = (sign) =>
    within(inView.reduce((a, b) => (sign * mark.sizes[b] > sign * mark.sizes[a] ? b : a)));
  const moves = {
    ArrowLeft: () => along(inView, -1) ?? spot,
    ArrowRight: () => along(inView, 1) ?? spot,
    ArrowUp: () => vertical(-1),
    ArrowDown: () => vertical(1),
    PageUp: () => beside(-1),
    PageDown: () => beside(1),
    Home: () => within(inView[0]),
    End: () => within(inView.at(-1)),
    h: () => extreme(1),
    l: () => extreme(-1),
  };
  return !spot && /^(Arrow|Page)/.test(key) ? within(inView[0]) : moves[key]?.();
}
