// The frame of an operator's page: the switches, and the example that they choose.
// The page's own script has defined `views`.

const DIRECTIONS = ["forward", "backward"];
const ROW_HEIGHTS = range(16, 32, -1); // in pixels; all the tables' sizes follow from it

const chosen = data.settings.map((setting) => restored(setting.name, setting.start));
const stage = element("main");
let direction = restored("view", 0);
let board;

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

  let current;
  function point(name, index) {
    if (current === `${name} ${index}`) return;
    current = `${name} ${index}`;
    board.clear();
    const [equation, note] = explain[name](index);
    const line = element("p.equation", equation);
    line.classList.toggle("long", line.textContent.length > 100);
    readout.replaceChildren(line, element("p.note", note));
    // It never shrinks again, so that the tables below stay still under the pointer.
    readout.style.minHeight = `${readout.offsetHeight}px`;
    scrollToMarks(matrices);
  }
  point(...start);
  fit();
}

/** Take the largest tables with which the page fits the window, or else the smallest. */
function fit() {
  const [pictures, readout, matrices] = stage.querySelector(".stage")?.children ?? [];
  if (!pictures) return;
  readout.style.minHeight = "";
  const fits = () => {
    if (narrowScreen.matches) return true; // a finger needs large cells, and scrolls with ease
    if (isFramed) return pictures.offsetHeight <= 260; // the frame grows with the page
    return document.body.offsetHeight + 20 <= innerHeight; // a long sum takes another line
  };
  for (const height of ROW_HEIGHTS) {
    stage.style.setProperty("--row", `${height}px`);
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

/** Bring the marked column of a matrix that is wider than the window into view. */
function scrollToMarks(matrices) {
  const pinned = matrices.matches(".pinned") ? matrices.querySelector(".left").offsetWidth : 0;
  // On a narrow screen each matrix scrolls by itself.
  for (const scroller of narrowScreen.matches ? matrices.children : [matrices]) {
    const cell = scroller.querySelector("section:not(.left) :is(.picked, .window, .partner)");
    const isInUse = scroller.contains(board.pointed);
    if (!cell || isInUse) continue;
    const [box, frame] = [cell.getBoundingClientRect(), scroller.getBoundingClientRect()];
    if (box.left < frame.left + pinned || box.right > frame.right) {
      scroller.scrollLeft += box.right - frame.right + 2 * box.width;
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
addEventListener("resize", fit);
addEventListener("keydown", () => board.hold(null));

if (isFramed) {
  const tellHeight = () => parent.postMessage({ height: document.body.offsetHeight + 1 }, "*");
  new ResizeObserver(tellHeight).observe(document.body);
  addEventListener("message", tellHeight);
}
