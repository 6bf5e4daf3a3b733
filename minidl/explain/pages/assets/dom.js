// What every page uses. Strings only ever become text nodes, so no label is read as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const isFramed = window.parent !== window; // as in a notebook
const narrowScreen = matchMedia("(max-width: 700px)");

/** `element("p.note", "some text", child)` makes `<p class="note">`. Nulls are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child !== null));
  return made;
}

function range(count, start = 0, step = 1) {
  return Array.from({ length: count }, (_, i) => start + i * step);
}

function sizeOf(shape) {
  return shape.reduce((size, length) => size * length, 1);
}

/** The indices that a flat `index` stands for in an array of `shape`. */
function unravel(index, shape) {
  return shape.map((length, axis) => Math.floor(index / sizeOf(shape.slice(axis + 1))) % length);
}

function shapeText(shape) {
  return `(${shape.join(", ")})`;
}

/** A number with at most `decimals` decimals, or with an exponent if it is tiny or huge. */
function numberText(value, decimals = 4) {
  const size = Math.abs(value);
  const isExtreme = size >= 1e6 || (size > 0 && size < 10 ** (-decimals / 2 - 1));
  const text = isExtreme
    ? Number(value).toExponential(decimals - 2)
    : String(Number(Number(value).toFixed(decimals)));
  return text.replace("Infinity", "∞").replaceAll("-", "−");
}

// The browser's history keeps the choices. A page that was written anew may offer other ones.
const offered = JSON.stringify(data.settings ?? data.layers.map((layer) => layer.name));
const remembered = history.state?.offered === offered ? history.state : { offered };

/** The choice that the switch `name` had before a reload or the Back button, or else `start`. */
function restored(name, start) {
  return remembered[name] ?? start;
}

/** Call `follow` as a mouse hovers over `target`. A finger that moves is scrolling, not pointing. */
function onHover(target, follow) {
  target.addEventListener("pointermove", (event) => event.buttons || follow(event));
}

/** A group of radio buttons. `labels` are strings or elements. `onChange` gets an index. */
function choices(name, labels, start, onChange) {
  const buttons = labels.map((label, index) => {
    const input = Object.assign(element("input"), {
      type: "radio",
      name,
      checked: index === start,
      autocomplete: "off", // or the browser restores the button, and tells no script
    });
    input.addEventListener("change", () => {
      remembered[name] = index;
      if (!isFramed) history.replaceState(remembered, "");
      onChange(index);
    });
    return element("label", input, label);
  });
  const group = element("div.choices", buttons);
  group.setAttribute("role", "radiogroup");
  group.setAttribute("aria-label", name);
  return group;
}

/** The row and column that an arrow key leads to in a grid, or null for any other key. */
function arrowTarget(event, row, column, rows, columns) {
  const steps = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
  if (!(event.key in steps) || event.altKey || event.metaKey) return null;
  event.preventDefault();
  const [down, right] = steps[event.key];
  const clamp = (value, count) => Math.max(0, Math.min(value, count - 1));
  return [clamp(row + down, rows), clamp(column + right, columns)];
}
