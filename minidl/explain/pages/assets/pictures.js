// Draws arrays as pictures. Lightness rises with the value, so no picture depends on its colours.

const GREYS = [
  [0, 0, 0],
  [255, 255, 255],
];
const SIGNED = [
  [4, 16, 64],
  [28, 84, 190],
  [138, 140, 146],
  [250, 176, 40],
  [255, 250, 214],
];

/** An array from Python, with its values and a colour scale for all of them. */
class Picture {
  constructor(name, packed) {
    const bytes = Uint8Array.from(atob(packed.base64), (character) => character.charCodeAt(0));
    this.name = name;
    this.shape = packed.shape;
    this.fullShape = packed.fullShape;
    this.values = new Float32Array(bytes.buffer);
    const finite = this.values.filter(Number.isFinite);
    this.high = finite.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
    this.isSigned = ["weight", "gradient"].includes(name) || finite.some((value) => value < 0);
    this.low = this.isSigned ? -this.high : 0;
    this.colours = this.isSigned ? SIGNED : GREYS;
  }

  colour(value) {
    if (!Number.isFinite(value)) return [255, 0, 255];
    let size = value / (this.high || 1);
    // A few cells hold most of a gradient. The square root lets the others show.
    if (this.name === "gradient") size = Math.sign(size) * Math.sqrt(Math.abs(size));
    const place = (this.isSigned ? (size + 1) / 2 : size) * (this.colours.length - 1);
    const below = Math.min(Math.floor(place), this.colours.length - 2);
    const [from, to] = this.colours.slice(below);
    return from.map((part, i) => part + (to[i] - part) * (place - below));
  }

  legend(title) {
    const bar = element("span.bar");
    bar.style.background = `linear-gradient(90deg, ${this.colours.map((c) => `rgb(${c})`)})`;
    const [low, high] = this.ends();
    return element("span.legend", element("b", title), low, bar, high);
  }

  /** The two ends of the scale, as text. */
  ends() {
    return [this.low, this.high].map((end) => numberText(Number(end.toPrecision(2))));
  }

  /** Show the cell at `index` in the page's readout. */
  read(index) {
    const place = unravel(index, this.shape).join(", ");
    // It never shrinks, or the pictures below would move under the pointer.
    readout.style.minHeight = `${readout.getBoundingClientRect().height}px`;
    readout.textContent = `${this.name}[${place}] = ${numberText(this.values[index])}`;
  }

  /** Image number `plane` of the array's last two axes. */
  canvas(plane) {
    const [height, width] = this.shape.slice(-2);
    const start = plane * height * width;
    const canvas = paint(height, width, (cell) => this.colour(this.values[start + cell]));
    canvas.dataset.name = this.name;
    return this.readable(canvas, height, width, start);
  }

  /** The array as a glow over `photograph`, a canvas, to whose size it is stretched. */
  over(photograph) {
    const [height, width] = this.shape.slice(-2);
    const opacity = (cell) => (210 * this.values[cell]) / (this.high || 1);
    const glow = paint(height, width, (cell) => [255, 110, 0, opacity(cell)]);
    return this.readable(element("div.glow", photograph, glow), height, width, 0);
  }

  /** A one-axis array as bars that rise or fall from zero. */
  bars() {
    const bars = [...this.values].map((value) => {
      const bar = element("i");
      const share = Number.isFinite(value) ? value / (this.high || 1) : 0;
      const [zero, full] = this.low < 0 ? [50, 50] : [0, 100];
      bar.style.height = `${Math.abs(share) * full}%`;
      bar.style.bottom = `${zero + Math.min(share, 0) * full}%`;
      return element("span", bar);
    });
    const chart = element(this.low < 0 ? "div.bars.signed" : "div.bars", bars);
    chart.dataset.name = this.name;
    const frame = this.readable(chart, 1, bars.length, 0);
    frame.style.setProperty("--units", bars.length);
    return frame;
  }

  /** Wrap a drawing so that the pointer or the arrow keys read out its cells. */
  readable(drawing, rows, columns, start) {
    const cursor = element("div.cursor");
    const frame = element("div.frame", drawing, cursor);
    let here = [0, 0];
    const move = (row, column) => {
      here = [row, column];
      cursor.style.cssText = `top: ${(100 * row) / rows}%; height: ${100 / rows}%;
        left: ${(100 * column) / columns}%; width: ${100 / columns}%`;
      this.read(start + row * columns + column);
    };
    frame.tabIndex = 0;
    frame.setAttribute("role", "application");
    frame.setAttribute("aria-label", `${this.name}, ${rows} by ${columns} cells`);
    frame.addEventListener("focus", () => move(...here));
    frame.addEventListener("keydown", (event) =>
      move(...(arrowTarget(event, ...here, rows, columns) ?? here)),
    );
    const follow = ({ clientX, clientY }) => {
      const box = frame.getBoundingClientRect();
      const cell = (share, count) => Math.max(0, Math.min(Math.floor(share * count), count - 1));
      move(
        cell((clientY - box.top) / box.height, rows),
        cell((clientX - box.left) / box.width, columns),
      );
    };
    onHover(frame, follow);
    frame.addEventListener("click", follow); // a finger does not hover before it taps
    return frame;
  }
}

/** A canvas with one pixel a cell. `colourOf(cell)` gives RGB or RGBA, from 0 to 255. */
function paint(height, width, colourOf) {
  const canvas = Object.assign(element("canvas"), { width, height });
  const pixels = new ImageData(width, height);
  pixels.data.fill(255);
  for (const cell of range(height * width)) pixels.data.set(colourOf(cell), 4 * cell);
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}
