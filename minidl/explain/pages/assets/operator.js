// The frame of an operator's page: the switches, and the scene that they choose.
// The page's own script has defined `views`.

const chosen = data.settings.map((setting) => setting.start);
const stage = element("main");
let direction = "forward";

function draw() {
  const scene =
    data.scenes[data.settings.map((setting, i) => setting.choices[chosen[i]]).join(";")];
  if (scene.error) {
    const refusal = element(
      "div.refusal",
      element("h2", "minidl refuses this setting"),
      element("code", scene.error),
    );
    refusal.setAttribute("role", "alert");
    stage.replaceChildren(refusal);
    return;
  }

  const readout = element("div.readout");
  readout.setAttribute("role", "status");
  const board = new Board(scene, point);
  const { pictures, matrices, explain, start } = views[direction](board);
  const hint = "Point at any cell, or use Tab and the arrow keys.";
  const hatching = scene.isReal?.includes(0) ? " Hatched cells are padding." : "";
  const caption = element(
    "div.caption",
    element("code", scene.code),
    element("p.note", hint + hatching),
  );
  stage.replaceChildren(caption, element("div.stage", pictures, readout, matrices));
  // Smaller type keeps more of a large input in sight.
  stage.className = "";
  for (const size of ["compact", "tiny"]) {
    if (pictures.offsetHeight > 400) stage.className = size;
  }
  // The left matrix stays in place while the others scroll, unless it would hide most of them.
  const left = matrices.querySelector(".left");
  const pinned = left?.offsetWidth < 0.4 * matrices.offsetWidth ? left.offsetWidth : 0;
  matrices.classList.toggle("pinned", pinned > 0);
  matrices.style.setProperty("--pinned", `${pinned}px`);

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
    if (!matrices.matches(":hover, :focus-within")) scrollToMarks(matrices, pinned);
  }
  point(...start);
}

/** Bring the marked column of a matrix that is wider than the window into view. */
function scrollToMarks(matrices, pinned) {
  const cell = matrices.querySelector("section:not(.left) :is(.picked, .window)");
  if (!cell) return;
  const [box, frame] = [cell.getBoundingClientRect(), matrices.getBoundingClientRect()];
  if (box.left < frame.left + pinned || box.right > frame.right) {
    matrices.scrollLeft += box.right - frame.right + 2 * box.width;
  }
}

const switches = data.settings.map((setting, i) => {
  const group = choices(setting.name, setting.choices, setting.start, (index) => {
    chosen[i] = index;
    draw();
  });
  group.prepend(element("span.name", setting.name));
  return group;
});
const directions = choices("view", ["Forward", "Backward"], 0, (index) => {
  direction = ["forward", "backward"][index];
  draw();
});
document.querySelector("header").append(directions);
document.body.append(element("div.switches", switches), stage);
draw();
