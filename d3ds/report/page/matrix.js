"use strict";
// Draws the chosen window's matrix, before and after ordering. run.py packs the data.
const windows = JSON.parse(document.getElementById("matrices").textContent);
const figure = document.getElementById("matrix");
const [menu, slider, caption] = ["select", "input", "output"].map((s) => figure.querySelector(s));
const colour = (name) => getComputedStyle(figure).getPropertyValue(`--${name}`);
const unpack = (text, Kind) => Kind.from(atob(text), (letter) => letter.charCodeAt(0));

function drawMatrix(canvas, side, triangle) {
  canvas.width = canvas.height = side;
  const pen = canvas.getContext("2d");
  const [first, later] = [colour("first"), colour("later")];
  let next = 0;
  for (let row = 0; row < side; row++) {
    for (let column = row + 1; column < side; column++) {
      const value = triangle[next++];
      pen.globalAlpha = Math.abs(value) / 127;
      pen.fillStyle = value > 0 ? first : later;
      pen.fillRect(column, row, 1, 1);
      pen.fillStyle = value > 0 ? later : first;
      pen.fillRect(row, column, 1, 1);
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

function show(number) {
  const { side, triangles, strips, steps, removed } = windows[number];
  menu.value = slider.value = number;
  figure.querySelectorAll(".matrix").forEach((canvas, which) => {
    drawMatrix(canvas, side, unpack(triangles[which], Int8Array));
  });
  figure.querySelectorAll(".strip").forEach((canvas, which) => {
    canvas.hidden = !strips;
    if (strips) drawStrip(canvas, side, unpack(strips[which], Uint8Array));
  });
  const [first, last] = steps.map((step) => step.toLocaleString("en"));
  caption.textContent = `Steps ${first} to ${last}: ${Math.round(100 * removed)}% of the violation is removed.`;
}

windows.forEach((window, number) => menu.add(new Option(window.name, number)));
slider.max = windows.length - 1;
menu.oninput = slider.oninput = (event) => show(Number(event.target.value));
show(0);
