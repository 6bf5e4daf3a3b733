// The page of a model: the image and the prediction, a list of layers, and the chosen layer.

const OVERVIEW_CHANNELS = 6;
const HINT = "Point at a picture or tap it to read a number, or use the keys.";

const readout = element("p.readout", HINT);
readout.setAttribute("role", "status");

const layers = data.layers.map((layer) => ({
  ...layer,
  values: new Picture("value", layer.values),
  gradient: new Picture("gradient", layer.gradient),
  filters: layer.filters ? new Picture("weight", layer.filters) : null,
  cams: Object.entries(layer.cams ?? {}).map(([name, packed]) => new Picture(name, packed)),
}));
const targetName = data.classes[data.target];

function isMaps(layer) {
  return layer.values.shape.length === 3;
}

function layerTitle(layer) {
  return [element("small", `${layer.name}: `), element("b", layer.kind)];
}

/** The image as a person would see it: in colour if it has three channels. */
function photograph() {
  const { values, shape, low, high } = layers[0].values;
  const [channels, height, width] = shape;
  const planes = channels === 3 ? [0, 1, 2] : [0, 0, 0];
  const level = (value) => (255 * (value - low)) / (Math.max(high, 1) - low);
  return paint(height, width, (cell) =>
    planes.map((plane) => level(values[plane * height * width + cell])),
  );
}

function prediction() {
  const likeliest = range(data.classes.length).sort(
    (a, b) => data.probabilities[b] - data.probabilities[a],
  );
  const rows = likeliest.slice(0, 4).flatMap((index) => {
    const percent = 100 * data.probabilities[index];
    const bar = element("i");
    bar.style.width = `${percent}%`;
    return [
      element("span.class", data.classes[index]),
      element("span.track", bar),
      `${percent.toFixed(1)}%`,
    ];
  });
  const truth =
    data.label === null
      ? null
      : element("p", "True class: ", element("b", data.classes[data.label]));
  return element(
    "section.prediction",
    photograph(),
    element("div", element("p", "Predicted: ", element("b", data.classes[data.predicted])), truth),
    element(
      "div.odds",
      rows.map((part) => (typeof part === "string" ? element("span", part) : part)),
    ),
  );
}

function classActivationMaps(layer) {
  if (!layer?.cams.length) return [];
  const figures = layer.cams.map((cam) =>
    element(
      "figure",
      element("figcaption.note", cam.high ? cam.name : `${cam.name}: none`),
      cam.over(photograph()),
    ),
  );
  const note =
    "Orange marks evidence: the sum of the layer's feature maps, each weighted by its gradient. " +
    "Grad-CAM takes each map's mean gradient. HiResCAM takes that at each position, which is " +
    "more faithful if the maps are flattened into a dense layer.";
  const title = element("h2", `Evidence for “${targetName}” in `, ...layerTitle(layer));
  return [element("section.cams", figures, element("div", title, element("p.note", note)))];
}

function overview() {
  const sample = (layer, picture) => {
    if (!isMaps(layer)) return picture.bars();
    const count = Math.min(picture.shape[0], OVERVIEW_CHANNELS);
    return element(
      "div.sample",
      range(count).map((channel) => picture.canvas(channel)),
    );
  };
  const rows = layers.flatMap((layer) => [
    element("div", element("p", layerTitle(layer)), element("p.note", shapeText(layer.shape))),
    sample(layer, layer.values),
    sample(layer, layer.gradient),
  ]);
  const heads = ["Layer", "What it computes ↓", `Gradient of the score of “${targetName}” ↑`];
  const note =
    "Lighter is higher, and among colours grey is zero. " +
    "Choose a layer for its filters and all its channels.";
  return [
    ...classActivationMaps(layers.findLast((layer) => layer.cams.length)),
    element("p.note", note),
    element(
      "div.overview",
      heads.map((head) => element("h2", head)),
      rows,
    ),
  ];
}

/** One filter: a kernel for each input channel, in a square. */
function filterPicture(filters, filter) {
  const kernels = filters.shape[1];
  const square = element(
    "div.kernels",
    range(kernels, filter * kernels).map((plane) => filters.canvas(plane)),
  );
  square.style.gridTemplateColumns = `repeat(${Math.ceil(Math.sqrt(kernels))}, 1fr)`;
  return square;
}

/** A card for each channel, with its filter, its feature map and its gradient side by side. */
function channelCards({ values, gradient, filters }) {
  const cards = range(values.shape[0]).map((channel) => {
    const pictures = [
      filters && filterPicture(filters, channel),
      values.canvas(channel),
      gradient.canvas(channel),
    ];
    return element(
      "figure",
      element("figcaption.note", `channel ${channel}`),
      element("div.card", pictures),
    );
  });
  const gallery = element("div.gallery", cards);
  gallery.style.setProperty("--pictures", filters ? 3 : 2);
  gallery.classList.toggle("few", cards.length <= 3);
  return [gallery];
}

function unitCharts({ values, gradient, filters }, isLast) {
  const hasNames = isLast && values.shape[0] === data.classes.length;
  const unitName = (unit) => (hasNames ? data.classes[unit] : `unit ${unit}`);
  const names = () =>
    element(
      "div.names",
      data.classes.map((name) => element("span", name)),
    );
  const charts = [
    [hasNames ? "Class scores" : "Values", values],
    ["Gradients", gradient],
  ].map(([title, picture]) =>
    element(
      "section.chart",
      element("h2", title, element("small", ` on a scale from ${picture.ends().join(" to ")}`)),
      picture.bars(),
      hasNames && data.classes.length <= 30 ? names() : null,
    ),
  );
  if (!filters) return charts;
  const templates = range(filters.shape[0]).map((unit) =>
    element("figure", element("figcaption.note", unitName(unit)), filterPicture(filters, unit)),
  );
  const title = element(
    "div.legends",
    filters.legend("Each unit's weights, laid out like the image"),
  );
  return [...charts, title, element("div.gallery", templates)];
}

/** Says so when the page holds only the start of an array's axis. */
function cutNote(picture, axis, things) {
  const [shown, all] = [picture?.shape[axis], picture?.fullShape[axis]];
  return shown < all ? ` Showing the first ${shown} of ${all} ${things}.` : "";
}

function detail(layer) {
  const { values, gradient, filters } = layer;
  const note =
    `The result has shape ${shapeText(layer.shape)}. A gradient says how fast the score of ` +
    `“${targetName}” rises with that cell.` +
    cutNote(values, 0, isMaps(layer) ? "channels" : "units") +
    cutNote(filters, 1, "kernels of each filter") +
    (isMaps(layer) ? "" : cutNote(filters, 0, "units' weights"));
  const head = [element("h2.call", layer.call ?? layer.kind), element("p.note", note)];
  if (!isMaps(layer)) return [...head, ...unitCharts(layer, layer === layers.at(-1))];
  const legends = element(
    "div.legends",
    filters && filters.legend("Left: filter"),
    values.legend(`${filters ? "Middle" : "Left"}: feature map`),
    gradient.legend("Right: gradient, by its square root"),
  );
  return [...head, ...classActivationMaps(layer), legends, ...channelCards(layer)];
}

function show(index) {
  readout.textContent = HINT;
  readout.style.minHeight = "";
  stage.replaceChildren(...(index ? detail(layers[index - 1]) : overview()));
}

const stage = element("div.stage");
const column = element("div", readout, stage);
const first = restored("layer", 0);
const menu = choices("layer", ["All layers", ...layers.map(layerTitle)], first, (index) => {
  show(index);
  // A new layer is read from its top. On a narrow screen that lies below the menu.
  const { top } = column.getBoundingClientRect();
  if (top < 0 || narrowScreen.matches) scrollBy(0, top);
});
show(first);
document.body.append(element("main", element("aside", prediction(), menu), column));
