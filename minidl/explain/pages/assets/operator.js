// The frame of an operator's page: the switches, and the example that they choose.
// The page's own script has defined `views`.

const DIRECTIONS = ["forward", "backward"];
const ROW_HEIGHTS = range(16, 32, -1); // in pixels; all the tables' sizes follow from it

const chosen = data.settings.map((setting) => restored(setting.name, setting.start));
const stage = element("main");
let direction = restored("view", 0);
let board;
let longest; // for each array, the lines of the longest explanation of one of its cells

function draw() {
  const example =
    data.examples[data.settings.map((setting, i) => setting.choices[chosen[i]]).join(";")];
  if (example.error) {
    const refusal = element(
      "div.refusal",
      element("h2", "minidl refuses this setting"),
      element("code", example.error),
    );
    refusal.setAttribute("role", "alert");
    stage.replaceChildren(refusal);
    return;
  }

  const readout = element("div.readout");
  readout.setAttribute("role", "status");
  board = new Board(example, point);
  const { pictures, matrices, explain, start } = views[DIRECTIONS[direction]](board);
  const hint = "Point at a cell, click to hold it, or use the keys.";
  const hatching = example.isReal?.includes(0) ? " Hatched cells are padding." : "";
  const caption = element(
    "div.caption",
    element("code", example.code),
    element("p.note", hint + hatching),
  );
  stage.replaceChildren(caption, element("div.stage", pictures, readout, matrices));

  longest = Object.keys(explain)
    .filter((name) => example[name])
    .map((name) => readoutLines(...longestExplanation(name, explain[name])));

  let current;
  function point(name, index) {
    if (current === `${name} ${index}`) return;
    current = `${name} ${index}`;
    board.clear();
    readout.replaceChildren(...readoutLines(...explain[name](index)));
    scrollToMarks(matrices);
  }
  point(...start);
  fit();
}

function readoutLines(equation, note) {
  const line = element("p.equation", equation);
  line.classList.toggle("long", line.textContent.length > 100);
  return [line, element("p.note", note)];
}

/** Of a large array only some cells are tried. A still longer text scrolls inside the readout. */
function longestExplanation(name, explain) {
  const indices = board.indices(name);
  const tried = indices.filter((index) => index % Math.ceil(indices.length / 100) === 0);
  const length = (explanation) => element("p", ...explanation).textContent.length;
  return tried.map(explain).reduce((a, b) => (length(b) > length(a) ? b : a));
}

/** Give the readout the height of its longest text, so that no table moves under the pointer. */
function fixHeight(readout) {
  const shown = [...readout.children];
  readout.style.height = "";
  const heights = longest.map((lines) => {
    readout.replaceChildren(...lines);
    return readout.offsetHeight;
  });
  readout.replaceChildren(...shown);
  readout.style.height = `${Math.max(...heights) + 1}px`;
}

/** Take the largest tables with which the page fits the window, or else the smallest. */
function fit() {
  const [pictures, readout, matrices] = stage.querySelector(".stage")?.children ?? [];
  if (!pictures) return;
  const fits = () => {
    if (narrowScreen.matches) return true; // a finger needs large cells, and scrolls with ease
    if (isFramed) return pictures.offsetHeight <= 260; // the frame grows with the page
    return document.body.offsetHeight <= innerHeight;
  };
  for (const height of ROW_HEIGHTS) {
    stage.style.setProperty("--row", `${height}px`);
    fixHeight(readout);
    if (fits()) break;
  }
  // The left matrix stays in place while the others scroll, unless it would hide most of them.
  matrices.classList.remove("pinned");
  const left = matrices.querySelector(".left");
  const isPinned = !narrowScreen.matches && left?.offsetWidth < 0.4 * matrices.offsetWidth;
  matrices.classList.toggle("pinned", isPinned);
  matrices.style.setProperty("--pinned", `${isPinned ? left.offsetWidth : 0}px`);
  scrollToMarks(matrices);
}

/** Bring a wide matrix's marked columns into view: all if they fit, or else the first ones. */
function scrollToMarks(matrices) {
  const left = matrices.querySelector(":scope.pinned > .left");
  const pinned = left ? left.offsetWidth + 12 : 0; // with its white edge
  // On a narrow screen each matrix scrolls by itself.
  for (const scroller of narrowScreen.matches ? matrices.children : [matrices]) {
    const marks = scroller.querySelectorAll("section:not(.left) :is(.picked, .window, .partner)");
    const isInUse = scroller.contains(board.pointed);
    if (!marks.length || isInUse) continue;
    const boxes = [...marks].map((cell) => cell.getBoundingClientRect());
    const frame = scroller.getBoundingClientRect();
    const roomBefore = Math.min(...boxes.map((box) => box.left)) - frame.left - pinned;
    const roomAfter = frame.right - Math.max(...boxes.map((box) => box.right));
    if (roomBefore < 0 || roomAfter < 0) {
      scroller.scrollLeft += roomBefore - Math.max((roomBefore + roomAfter) / 2, 0);
    }
  }
}

const switches = data.settings.map((setting, i) => {
  const group = choices(setting.name, setting.choices, chosen[i], (index) => {
    chosen[i] = index;
    draw();
  });
  group.prepend(element("span.name", setting.name));
  return group;
});
const directions = choices("view", ["Forward", "Backward"], direction, (index) => {
  direction = index;
  draw();
});
document.querySelector("header").append(directions);
document.body.append(element("div.switches", switches), stage);
draw();
let width = innerWidth;
addEventListener("resize", () => {
  // A phone's height changes in the middle of a swipe, as its address bar slides away.
  if (!narrowScreen.matches || innerWidth !== width) fit();
  width = innerWidth;
});
addEventListener("keydown", () => board?.hold(null));

if (isFramed) {
  const tellHeight = () => parent.postMessage({ height: document.body.offsetHeight + 1 }, "*");
  new ResizeObserver(tellHeight).observe(document.body);
  addEventListener("message", tellHeight);
}
