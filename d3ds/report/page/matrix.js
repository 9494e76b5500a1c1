"use strict";
// Draws the advantage matrices and the influence between sources, which matrices.py packs.
const unpack = (text, Kind) => new Kind(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
const signed = (value) => (value > 0 ? "+" : "") + written(value, 3);

function showScale(figure, full) {
  const [low, high] = figure.querySelectorAll(".scale span");
  [low.textContent, high.textContent] = [`${signed(-full)} or less`, `${signed(full)} or more`];
}

// Lets the mouse, a finger or the arrow keys choose a cell. Returns a function that reads it again.
function readCells(element, sideOf, describe) {
  const [frame, output] = [make("b", ""), element.closest("figure").querySelector("output")];
  let cell = null;
  function choose(place) {
    const side = sideOf();
    cell = place.map((n) => clamp(Math.floor(n), 0, side - 1));
    element.closest("figure").querySelector(".cells > b")?.remove();
    const [top, left, width] = [...cell, 1].map((n) => `${(100 * n) / side}%`);
    Object.assign(element.appendChild(frame).style, { top, left, width });
    output.textContent = describe(...cell);
  }
  element.onpointerdown = element.onpointermove = ({ clientX, clientY }) => {
    const { top, left, width } = element.getBoundingClientRect();
    choose([clientY - top, clientX - left].map((pixels) => (pixels / width) * sideOf()));
  };
  element.onkeydown = (event) => {
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(move.map((by, axis) => (cell?.[axis] ?? 0) + by * (event.shiftKey ? 10 : 1)));
    frame.scrollIntoView({ block: "nearest", inline: "nearest" });
  };
  return () => frame.isConnected && choose(cell);
}

// Returns a function from a row and a column to S, before ordering (0) or after it (1).
function matrixOf({ side, order, unit, triangles }, which) {
  const triangle = unpack(triangles[order ? 0 : which], Int16Array);
  const above = (row, column) => unit * triangle[row * side - (row * (row + 3)) / 2 + column - 1];
  const value = (row, column) => (row === column ? 0 : row < column ? above(row, column) : -above(column, row));
  return order && which ? (row, column) => value(order[row], order[column]) : value;
}

function drawMatrix(canvas, { side, full }, value) {
  canvas.width = canvas.height = side;
  const pen = canvas.getContext("2d");
  const [first, later] = [colour("first"), colour("later")];
  for (let row = 0; row < side; row++) {
    for (let column = 0; column < side; column++) {
      pen.globalAlpha = Math.min(Math.abs(value(row, column)) / full, 1);
      pen.fillStyle = value(row, column) > 0 ? first : later;
      pen.fillRect(column, row, 1, 1);
    }
  }
}

function drawStrip(canvas, side, shares) {
  [canvas.width, canvas.height] = [side, 255];
  const pen = canvas.getContext("2d");
  const sources = shares.length / side;
  const colours = Array.from({ length: sources }, (_, number) => colour(`c${number}`));
  for (let batch = 0; batch < side; batch++) {
    let bottom = 255;
    colours.forEach((own, source) => {
      const height = shares[batch * sources + source];
      pen.fillStyle = own;
      pen.fillRect(batch, (bottom -= height), 1, height);
    });
  }
}

function describeCell(entry, which, value, cell) {
  const { side, order, steps: [first, last] } = entry;
  const edge = (place) => Math.floor((place * (last - first + 1)) / side);
  const [row, column] = cell.map((place) => {
    if (order) return `batch ${(which ? order[place] : place) + 1}`;
    return `places ${edge(place) + 1} to ${edge(place + 1)}`;
  });
  const advice = value ? `, so ${value > 0 ? row : column} should go first` : "";
  return `Row ${row}, column ${column}: ${order ? "S" : "the mean of S"} is ${signed(value)}${advice}.`;
}

function setUpMatrices(figure) {
  const windows = dataOf(figure);
  const [menu, slider, caption] = ["select", "input", ".steps"].map((s) => figure.querySelector(s));
  let entry, values;
  const readers = Array.from(figure.querySelectorAll(".cells"), (element, which) =>
    readCells(element, () => entry.side, (...cell) => describeCell(entry, which, values[which](...cell), cell)));

  function show(number) {
    entry = windows[(menu.value = slider.value = number)];
    values = [0, 1].map((which) => matrixOf(entry, which));
    figure.querySelectorAll(".matrix").forEach((canvas, which) => drawMatrix(canvas, entry, values[which]));
    figure.querySelectorAll(".strip").forEach((canvas, which) => {
      canvas.hidden = !entry.strips;
      if (entry.strips) drawStrip(canvas, entry.side, unpack(entry.strips[which], Uint8Array));
    });
    const [first, last] = entry.steps.map((step) => step.toLocaleString("en"));
    caption.textContent = `Steps ${first} to ${last}: ${Math.round(100 * entry.removed)}% of the violation is removed.`;
    showScale(figure, entry.full);
    readers.forEach((readAgain) => readAgain());
  }

  windows.forEach(({ name }, number) => menu.add(new Option(name, number)));
  slider.max = windows.length - 1;
  menu.oninput = slider.oninput = ({ target }) => show(Number(target.value));
  // The browser's own memory of the two controls is off, as it would restore them without the matrix.
  menu.onchange = slider.onchange = () => history.replaceState(entry.name, "");
  darkMode.addEventListener("change", () => show(Number(menu.value)));
  show(Math.max(windows.findIndex(({ name }) => name === history.state), 0));
}

function setUpInfluence(figure) {
  const [{ names, between, isSteady, full }, grid] = [dataOf(figure), figure.querySelector(".cells")];
  between.forEach((values, row) => values.forEach((value, column) => {
    const cell = grid.appendChild(make("i", isSteady[row][column] ? "steady" : ""));
    const strength = Math.min(Math.abs(value) / full, 1) * (isSteady[row][column] ? 100 : 45);
    cell.style.backgroundColor = `color-mix(in srgb, var(--${value > 0 ? "first" : "later"}) ${strength}%, transparent)`;
  }));
  showScale(figure, full);
  readCells(grid, () => names.length, (row, column) => {
    const value = between[row][column];
    if (value === null) return `${names[row]} and ${names[column]}: no value.`;
    const trust = isSteady[row][column] ? "steady" : "within the noise";
    return `${names[row]} ${value > 0 ? "before" : "after"} ${names[column]}: ${signed(value)}, ${trust}.`;
  });
}

setUpMatrices(document.getElementById("matrix"));
document.querySelectorAll("#influence").forEach(setUpInfluence);
