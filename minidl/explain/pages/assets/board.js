// Draws an example's arrays as tables of numbers, and marks cells in them.
//
// A cell is known by its array's name and its flat index. An array may be drawn twice, as images
// and as a matrix, and a mark then shows in both.

class Board {
  /** `onPoint(name, index)` is called when the mouse or the keyboard reaches a cell. */
  constructor(example, onPoint) {
    this.example = example;
    this.onPoint = onPoint;
    this.cells = new Map();
    this.marked = [];
    this.pointed = null;
    this.held = null;
  }

  /** An array's last two axes as images, side by side. `words` name the axes before them. */
  images(name, title, words) {
    const { shape } = this.example[name];
    const [height, width] = shape.slice(-2);
    const outer = shape.slice(0, -2);
    const figures = range(sizeOf(outer)).map((plane) => {
      const rows = range(height, plane * height * width, width).map((start) => range(width, start));
      const places = unravel(plane, outer).map((place, axis) => `${words[axis]} ${place}`);
      const caption = places.filter((_, axis) => outer[axis] > 1).join(", ");
      const table = this.table(name, `${title} ${caption}`, rows);
      return element("figure", table, caption ? element("figcaption.note", caption) : null);
    });
    const planes = element("div.planes", figures);
    if (outer[1] > 1) planes.style.gridTemplateColumns = `repeat(${outer[1]}, auto)`;
    planes.classList.toggle("by-filter", outer[1] > 1);
    return evenColumns(element("section", element("h2", title), planes))[0];
  }

  /** An array of one axis, as a column. */
  vector(name, title) {
    const rows = this.indices(name).map((index) => [index]);
    const table = element("div.planes", this.table(name, title, rows));
    return evenColumns(element("section", element("h2", title), table))[0];
  }

  /** An array with all axes but the first flattened. */
  matrix(name, title, { transposed = false } = {}) {
    const { shape } = this.example[name];
    const [height, width] = [shape[0], sizeOf(shape.slice(1))];
    const rows = transposed
      ? range(width).map((column) => range(height, column, width))
      : range(height).map((row) => range(width, row * width));
    const size = element("small", ` ${rows.length} × ${rows[0].length}`);
    const table = this.table(name, title, rows);
    for (const cell of table.querySelectorAll("td")) {
      cell.textContent = cell.textContent.replace(/^(−?)0\./, "$1."); // a matrix is short of room
    }
    return element("section", element("h2", title, size), table);
  }

  table(name, title, rows) {
    const cells = rows.map((row) => row.map((index) => this.cell(name, index)));
    const table = element(
      "table",
      cells.map((row) => element("tr", row)),
    );
    table.setAttribute("role", "grid");
    table.setAttribute("aria-label", title);

    // Tab reaches one cell of each table, and the arrow keys move on from there.
    let entry = cells[0][0];
    entry.tabIndex = 0;
    table.addEventListener("focusin", ({ target }) => {
      entry.tabIndex = -1;
      entry = target;
      entry.tabIndex = 0;
    });
    table.addEventListener("keydown", (event) => {
      const here = [entry.parentElement.rowIndex, entry.cellIndex];
      const next = arrowTarget(event, ...here, cells.length, cells[0].length);
      if (next) cells[next[0]][next[1]].focus();
    });
    return table;
  }

  cell(name, index) {
    const cell = element("td", numberText(this.value(name, index), 2));
    cell.tabIndex = -1;
    Object.assign(cell.dataset, { name, index });
    cell.classList.toggle("zero", this.value(name, index) === 0);
    const point = () => {
      this.pointed = cell;
      this.onPoint(name, index);
    };
    onHover(cell, () => this.held || point());
    cell.addEventListener("focus", point);
    cell.addEventListener("click", () => {
      this.hold(this.held === cell ? null : cell);
      point();
    });
    this.cells.set(`${name} ${index}`, [...this.find(name, [index]), cell]);
    return cell;
  }

  /** Keep to `cell` wherever the pointer goes. Null lets go. */
  hold(cell) {
    this.held?.classList.remove("held");
    this.held = cell;
    cell?.classList.add("held");
  }

  find(name, indices) {
    return indices.flatMap((index) => this.cells.get(`${name} ${index}`) ?? []);
  }

  value(name, index) {
    return this.example[name].values[index];
  }

  indices(name) {
    return range(this.example[name].values.length);
  }

  /** The flat index of the middle cell of an array's first image. */
  middle(name) {
    const [height, width] = this.example[name].shape.slice(-2);
    return Math.floor((height - 1) / 2) * width + Math.floor((width - 1) / 2);
  }

  /** A cell as Python would name it: "y[0, 2, 1]". Padding is not counted. */
  label(name, index) {
    const place = unravel(index, this.example[name].shape);
    if (name === "x" || name === "dx") {
      this.example.origin?.forEach((before, axis) => (place[axis + 1] -= before));
    }
    return `${name}[${place.join(", ")}]`;
  }

  /** A cell's value for use in a sum. */
  term(name, index) {
    const value = this.value(name, index);
    return value < 0 ? `(${numberText(value)})` : numberText(value);
  }

  /** The line "cell = working = value". */
  equation(name, index, working) {
    const value = numberText(this.value(name, index));
    const middle = working && working !== this.term(name, index) ? ` = ${working} = ` : " = ";
    return [element("b", this.label(name, index)), middle, element("b.result", value)];
  }

  /** Give cells a style until the next `clear`. */
  mark(style, name, indices) {
    for (const cell of this.find(name, indices)) {
      cell.classList.add(style);
      this.marked.push([cell, style]);
    }
  }

  clear() {
    for (const [cell, style] of this.marked.splice(0)) cell.classList.remove(style);
  }
}

/** Pictures of arrays in a row, with signs between them. */
function picturesRow(...parts) {
  // A sign stays with the picture after it when the row wraps.
  const [first, ...rest] = parts;
  const signed = range(rest.length / 2, 0, 2).map((i) =>
    element("div.signed", element("div.sign", rest[i]), rest[i + 1]),
  );
  return element("div.pictures", first, signed);
}

/** `left @ top = result`, with each result in line with the row and the column that make it. */
function productLayout(text, left, top, result) {
  const layout = element("div.product", element("p.note", text), top, left, result);
  layout.classList.toggle("no-left", left === null);
  evenColumns(top, result);
  if (left) evenColumns(left)[0].classList.add("left");
  return layout;
}

/** Make all the cells of some sections as wide as the widest. */
function evenColumns(...sections) {
  const cells = sections.flatMap((section) => [...section.querySelectorAll("td")]);
  const longest = cells.reduce((most, cell) => Math.max(most, cell.textContent.length), 0);
  for (const section of sections) section.style.setProperty("--characters", longest);
  return sections;
}
