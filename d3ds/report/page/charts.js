"use strict";
// Draws each chart with uPlot, from the table that charts.py made. Also opens a spike that is linked to.
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const darkMode = matchMedia("(prefers-color-scheme: dark)");
const dataOf = (element) => JSON.parse(element.querySelector("script").textContent);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const FEWEST_STEPS = 10; // in view
const FEW_RESTARTS = 12; // more are drawn as ticks, or they would hide the curves
const FEW_POINTS = 30;
const NOWHERE = { left: -10, top: -10 }; // hides uPlot's cursor

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function written(value, digits = 5) {
  const rounded = Number(value.toPrecision(digits));
  if (rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e15)) return rounded.toExponential();
  return rounded.toLocaleString("en", { maximumSignificantDigits: digits });
}

// Writes 200,000 as 200k, unless that would round a tick.
function ticks(values) {
  const areLarge = values.some((value) => Math.abs(value) >= 1e4);
  const short = (digits) => values.map((value) => {
    if (value === null) return "";
    return !areLarge || Math.abs(value) < 1e3 ? written(value, 6)
      : value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits }).replace("K", "k");
  });
  return String(short(4)) === String(short(10)) ? short(4) : values.map((value) => written(value, 10));
}

// Joins the rows in view into at most about `most` points, and keeps the peak of each.
function pointsInView({ first, last = first, series }, [left, right], most) {
  const start = Math.max(last.findLastIndex((x) => x < left), 0);
  const stop = first.findIndex((x) => x > right) + 1 || first.length;
  const slotOf = (row) => (stop - start > most ? Math.floor(((first[row] - left) / (right - left)) * most) : row);
  const points = [];
  for (let row = start; row < stop; row++) {
    if (row === start || slotOf(row) !== slotOf(row - 1)) {
      points.push({ first: first[row], values: series.map(() => null) });
    }
    const point = Object.assign(points.at(-1), { last: last[row] });
    point.x = (point.first + point.last) / 2;
    series.forEach(({ mean, low = mean, high = mean, at = first }, number) => {
      if (mean[row] === null) return;
      const value = (point.values[number] ??= { mean: 0, weight: 0, low: Infinity, high: -Infinity });
      const weight = last[row] - first[row] + 1;
      value.mean += ((mean[row] - value.mean) * weight) / (value.weight += weight);
      value.low = Math.min(value.low, low[row]);
      if (high[row] > value.high) Object.assign(value, { high: high[row], at: at[row] });
    });
  }
  return points;
}

class Chart {
  constructor(element) {
    Object.assign(this, { element, table: dataOf(element), points: [] });
    const { end, series } = this.table;
    this.view = this.whole = [0, end || 1];
    // What uPlot draws: each series' mean, and for some the band between its lows and highs.
    this.drawn = series.flatMap((one, number) =>
      (one.hasPeaks ? ["high", "low", "mean"] : ["mean"]).map((part) => ({ ...one, number, part })));
    if (this.table.isStacked) this.drawn.reverse();
    this.marks = make("div", "marks");
    this.readout = make("output", "readout");
    this.plot = new uPlot(this.options(), [[], ...this.drawn.map(() => [])], element);
    this.plot.over.append(this.marks);
    element.append(this.readout);
    element.after(this.legend(), this.buttons());
    this.listen();
    this.show(this.view);
  }

  options() {
    const { isLog, isShare, isStacked, unit, height = 280 } = this.table;
    const axis = {
      stroke: () => colour("muted"), font: "12px system-ui, sans-serif",
      grid: { stroke: () => colour("grid"), width: 1 }, ticks: { show: false },
      values: (_, values) => ticks(values),
    };
    const wholeSteps = Array.from({ length: 36 }, (_, n) => [1, 2, 5][n % 3] * 10 ** Math.floor(n / 3));
    const range = (_, low, high) => {
      if (low === null || isStacked) return [isLog ? 0.1 : 0, 1];
      if (isShare) return [Math.min(low, 0), 1];
      if (isLog) return uPlot.rangeLog(low, high, 10, false);
      const spare = 0.05 * (high - low || Math.abs(high) || 1);
      return [low < 0 ? low - spare : Math.max(low - spare, 0), high + spare];
    };
    return {
      width: this.element.clientWidth, height, padding: [this.table.marks.length ? 30 : 10, 22, 0, 0],
      legend: { show: false },
      cursor: {
        y: false, drag: { setScale: false }, points: { show: !isStacked && undefined },
        // A browser also says that the mouse has left after a tap, which must not clear the values.
        bind: { mouseleave: (_plot, _target, leave) => (event) => this.followsMouse && leave(event) },
      },
      scales: { x: { time: false, range: () => this.view }, y: { range, distr: isLog ? 3 : 1 } },
      axes: [
        { ...axis, grid: { show: false }, size: 22, space: 64, ...(unit === "step" && { incrs: wholeSteps }),
          label: unit, labelSize: 18, labelFont: axis.font },
        { ...axis, size: 54, ...(isStacked && { values: (_, values) => values.map((value) => this.written(value)) }) },
      ],
      series: [{}, ...this.drawn.map((one) => this.style(one))],
      bands: this.drawn.flatMap((one, n) =>
        (one.part === "high" ? [{ series: [n + 1, n + 2], fill: () => `${colour(one.colour)}1c` }] : [])),
      hooks: {
        draw: [() => this.placeMarks()],
        setCursor: [({ cursor }) => this.read(cursor.left < 0 ? null : this.points[cursor.idx])],
        setSelect: [(plot) => {
          const { left, width } = plot.select;
          plot.setSelect({ width: 0, height: 0 }, false);
          if (width > 4) this.zoomTo(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
        }],
      },
    };
  }

  style({ colour: name, part, isDashed, number }) {
    const isBand = part !== "mean";
    const stroke = () => (name === "faint" ? `${colour("muted")}66` : colour(name) + (isBand ? "77" : ""));
    if (this.table.isStacked) {
      return { stroke, fill: stroke, width: 0, points: { show: false }, paths: uPlot.paths.stepped({ align: -1 }) };
    }
    const hasDots = () => !isBand && this.points.filter(({ values }) => values[number]).length <= FEW_POINTS;
    return {
      stroke, width: isBand ? 0.7 : 1.6, dash: isDashed ? [4, 3].map((n) => n * devicePixelRatio) : [],
      spanGaps: true, points: { show: hasDots, fill: stroke, size: 5 },
    };
  }

  legend() {
    const { series, marks } = this.table;
    const entries = new Map(series.length < 2 ? [] : series.map((one) =>
      [one.colour === "faint" ? "others" : one.name, one.colour + (one.isDashed ? " dashed" : "")]));
    if (marks.some(({ kind }) => kind === "restart")) entries.set("restart", "restart");
    if (marks.some(({ kind }) => kind === "spike")) entries.set("spike: click for its text", "spike");
    return make("ul", "legend", ...[...entries].map(([name, kind]) => make("li", "", make("i", kind), name)));
  }

  buttons() {
    const buttons = [["+", "Zoom in", 0.5], ["−", "Zoom out", 2], ["all", "Show all", Infinity]].map(
      ([sign, title, factor]) => Object.assign(make("button", "", sign), { title, ariaLabel: title, onclick: () => this.zoom(factor) }));
    this.outButtons = buttons.slice(1);
    return make("div", "zoom", ...buttons);
  }

  listen() {
    const { element, plot } = this;
    plot.over.onpointerdown = plot.over.onpointermove = (event) => {
      this.followsMouse = event.pointerType === "mouse";
      if (this.followsMouse) return;
      element.focus({ preventScroll: true });
      const left = clamp(event.clientX - plot.over.getBoundingClientRect().left, 0, plot.over.clientWidth);
      plot.setCursor({ left, top: 0 });
    };
    element.ondblclick = () => this.zoom(Infinity);
    element.onblur = () => plot.setCursor(NOWHERE);
    element.onkeydown = (event) => {
      const far = event.shiftKey ? 10 : 1;
      const move = { ArrowLeft: -far, ArrowRight: far, Home: -Infinity, End: Infinity }[event.key];
      const factor = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity, Escape: Infinity }[event.key];
      if (event.ctrlKey || event.metaKey || event.altKey || !(move || factor)) return;
      event.preventDefault();
      this.followsMouse = false;
      const x = move ? this.moveBy(move) : this.point?.x;
      if (factor) this.zoom(factor);
      if (x !== undefined) queueMicrotask(() => plot.setCursor({ left: Math.max(plot.valToPos(x, "x"), 0), top: 0 }));
    };
    darkMode.addEventListener("change", () => plot.redraw());
    new ResizeObserver(() => {
      if (element.clientWidth === plot.width) return;
      plot.setCursor(NOWHERE); // its old place may lie outside the screen now
      plot.setSize({ width: element.clientWidth, height: plot.height });
      this.show(this.view);
    }).observe(element);
  }

  // Returns the x of the point that many further on, and brings it into view.
  moveBy(count) {
    const { points, table: { first, last = first }, view: [left, right] } = this;
    const resumed = this.centre >= left && this.centre <= right ? this.centre : left;
    const from = this.point ? points.indexOf(this.point) : points.findIndex(({ x }) => x >= resumed) - Math.sign(count);
    const x = { [-Infinity]: first[0], [Infinity]: last.at(-1) }[count] ?? points[clamp(from + count, 0, points.length - 1)].x;
    if (x < left || x > right) this.zoomTo(x - (right - left) / 2, x + (right - left) / 2);
    return x;
  }

  // Zooms around the point that was read last, or else the middle.
  zoom(factor) {
    const [left, right] = this.view;
    const centre = this.centre >= left && this.centre <= right ? this.centre : (left + right) / 2;
    const half = Math.min((factor * (right - left)) / 2, this.whole[1]);
    this.zoomTo(centre - half, centre + half);
  }

  // All charts with the same unit follow.
  zoomTo(left, right) {
    const { unit } = this.table;
    const width = Math.max(right - left, unit === "step" ? FEWEST_STEPS : this.whole[1] / 1000);
    const start = clamp((left + right - width) / 2, 0, this.whole[1] - width);
    for (const chart of charts.filter(({ table }) => table.unit === unit)) {
      chart.show(width >= this.whole[1] ? chart.whole : [start, start + width]);
    }
  }

  show(view) {
    const { table, plot } = this;
    this.view = view;
    this.points = pointsInView(table, view, Math.max(plot.width / 2, 150));
    const height = ({ values }, { number, part }) => {
      if (table.isStacked) return values.slice(0, number + 1).reduce((sum, { mean }) => sum + mean, 0);
      return values[number]?.[part] ?? null;
    };
    const isJoined = this.points.some(({ first, last }) => last > first);
    const columns = this.drawn.map((one) => this.points.map((point) => (isJoined || one.part === "mean" ? height(point, one) : null)));
    plot.setData([this.points.map(({ x }) => x), ...columns]);
    this.outButtons.forEach((button) => (button.disabled = view === this.whole));
  }

  placeMarks() {
    const { plot, view: [left, right] } = this;
    const marks = this.table.marks.filter(({ step, kind }) => (step >= left || kind === "aside") && step <= right);
    const areMany = marks.filter(({ kind }) => kind === "restart").length > FEW_RESTARTS;
    const [elements, labels] = [new Map(), new Map()];
    for (const { step, kind, label, text } of marks) {
      const at = Math.max(plot.valToPos(step, "x"), 0);
      const element = kind === "spike"
        ? Object.assign(make("a", kind), { href: `#spike-${step}`, ariaLabel: text, tabIndex: -1 })
        : make("i", areMany && kind === "restart" ? "tick" : kind);
      element.style.left = `${at}px`;
      elements.set(`${kind} ${Math.round(at)}`, element);
      if (label) labels.set(at, new Set(labels.get(at)).add(label));
    }
    this.marks.replaceChildren(...elements.values());
    let free = -Infinity;
    for (const [at, names] of [...labels].sort(([a], [b]) => a - b)) {
      const label = this.marks.appendChild(make("span", "", [...names].join(", ")));
      const start = Math.min(at, plot.over.clientWidth + 20 - label.offsetWidth);
      label.style.left = `${start}px`;
      if (start < free) label.remove();
      else free = start + label.offsetWidth + 8;
    }
  }

  written(value) {
    return this.table.isStacked ? `${written(100 * value, 3)}%` : written(value);
  }

  read(point) {
    const { readout, table: { unit, series, marks } } = this;
    if (point === this.point) return;
    this.point = point;
    if (!point) return readout.replaceChildren();
    this.centre = point.x;
    const [first, last] = [point.first, point.last].map((x) => written(x, unit === "step" ? 15 : 5));
    const items = series.flatMap(({ name, colour, hasPeaks }, number) => {
      const value = point.values[number];
      if (!value) return [];
      const peak = hasPeaks && first !== last ? `, highest ${written(value.high)} at ${written(value.at, 15)}` : "";
      return make("li", "", make("i", colour), `${name}: ${this.written(value.mean)}${peak}`);
    });
    const here = marks.filter(({ step, text }) => text && step >= point.first && step <= point.last).slice(0, 3);
    readout.replaceChildren(
      make("b", "", first === last ? `${unit} ${first}` : `mean of ${unit.replace(/s?$/, "s")} ${first} to ${last}`),
      make("ul", "legend", ...items.reverse()),
      ...here.map(({ text }) => make("p", "", text.replaceAll("`", "").replace(/(?<=^.{120}).+/s, "…"))),
    );
    readout.classList.toggle("long", items.length > 16);
    const isOnLeft = point.x < (this.view[0] + this.view[1]) / 2;
    Object.assign(readout.style, { left: isOnLeft ? "" : 0, right: isOnLeft ? 0 : "" });
  }
}

const charts = Array.from(document.querySelectorAll(".chart"), (element) => new Chart(element));

function openSpike(hash) {
  const spike = document.getElementById(hash.slice(1));
  if (spike instanceof HTMLDetailsElement) spike.open = true;
}
addEventListener("hashchange", () => openSpike(location.hash));
addEventListener("click", ({ target }) => openSpike(target.hash ?? "")); // a second click changes no hash
openSpike(location.hash);
