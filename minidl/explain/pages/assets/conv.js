// The two views of a convolution. Each draws its arrays, and says how to explain a cell of each.

const views = {
  forward(board) {
    const windows = new Windows(board);
    const pictures = picturesRow(
      board.images("x", "Input x", ["channel"]),
      "∗",
      board.images("w", "Filters w", ["filter", "channel"]),
      ...(board.example.b ? ["+", board.vector("b", "Bias b")] : []),
      "=",
      board.images("y", "Output y", ["filter"]),
    );
    const matrices = productLayout(
      "im2col copies each window into a column. Each filter is flattened into a row. " +
        "A row times a column is one output cell, so one matrix product gives them all.",
      board.matrix("w", "w as rows"),
      board.matrix("cols", "cols = im2col(x)"),
      board.matrix("y", board.example.b ? "y = w @ cols + b" : "y = w @ cols"),
    );
    windows.showPadding("x", "cols", []);

    let lastFilter = 0; // a column of cols belongs to every filter

    function explainProduct(filter, window) {
      lastFilter = filter;
      const output = filter * windows.count + window;
      const weights = range(windows.rows, filter * windows.rows);
      const entries = windows.column(window);
      board.mark("picked", "y", [output]);
      board.mark("partner", "w", weights);
      board.mark("partner", "b", [filter]);
      board.mark("window", "cols", entries);
      board.mark("window", "x", windows.cellsOf(entries));
      const terms = weights.map(
        (w, i) => `${board.term("w", w)}·${board.term("cols", entries[i])}`,
      );
      if (board.example.b) terms.push(board.term("b", filter));
      const bias = board.example.b ? ", plus its bias" : "";
      const note = `Row ${filter} of w times column ${window} of cols${bias}: one filter on one window.`;
      return [board.equation("y", output, terms.join(" + ")), note];
    }

    function explainWeight(weight) {
      const entries = windows.row(weight % windows.rows);
      lastFilter = Math.floor(weight / windows.rows);
      board.mark("picked", "w", [weight]);
      board.mark("window", "cols", entries);
      board.mark("window", "x", windows.cellsOf(entries));
      board.mark("partner", "y", windows.row(lastFilter));
      return [
        board.equation("w", weight, ""),
        "Every window shares this weight. It meets one row of cols.",
      ];
    }

    function explainBias(filter) {
      lastFilter = filter;
      board.mark("picked", "b", [filter]);
      board.mark("partner", "y", windows.row(filter));
      return [board.equation("b", filter, ""), "It is added to every output of its filter."];
    }

    const explain = {
      b: explainBias,
      y: (output) => explainProduct(Math.floor(output / windows.count), output % windows.count),
      cols: (entry) => explainProduct(lastFilter, entry % windows.count),
      x: (cell) => windows.explainCopies(cell, (entry) => outputsAt(board, entry % windows.count)),
      w: explainWeight,
    };
    return { pictures, matrices, explain, start: ["y", board.middle("y")] };
  },

  backward(board) {
    const windows = new Windows(board);
    const pictures = picturesRow(
      board.images("x", "Input x", ["channel"]),
      "",
      board.images("dx", "dx = col2im(dcols)", ["channel"]),
      "",
      board.images("dw", "dw = dy @ cols.T", ["filter", "channel"]),
      ...(board.example.db ? ["", board.vector("db", "db")] : []),
      "←",
      board.images("dy", "Incoming gradient dy", ["filter"]),
    );
    const matrices = productLayout(
      "The same product, transposed, gives each window's gradient.",
      board.matrix("w", "w.T", { transposed: true }),
      board.matrix("dy", "dy as rows"),
      board.matrix("dcols", "dcols = w.T @ dy"),
    );
    windows.showPadding("x", "cols", []);
    windows.showPadding("dx", "dcols", ["dx"]);

    function explainColumn(output) {
      const window = output % windows.count;
      const entries = windows.column(window);
      board.mark("picked", "dy", [output]);
      board.mark(
        "partner",
        "w",
        range(windows.rows, Math.floor(output / windows.count) * windows.rows),
      );
      board.mark("window", "dcols", entries);
      board.mark("window", "dx", windows.cellsOf(entries));
      const note = `It scales its filter into column ${window} of dcols, which col2im adds back.`;
      return [board.equation("dy", output, ""), note];
    }

    function explainEntry(entry) {
      const outputs = outputsAt(board, entry % windows.count);
      const weights = range(outputs.length, Math.floor(entry / windows.count), windows.rows);
      const [cell] = windows.cellsOf([entry]);
      board.mark("picked", "dcols", [entry]);
      board.mark("partner", "w", weights);
      board.mark("partner", "dy", outputs);
      board.mark("window", "dx", [cell]);
      const terms = weights.map((w, i) => `${board.term("w", w)}·${board.term("dy", outputs[i])}`);
      const note = windows.isPadding(cell)
        ? "It falls on padding, so col2im drops it."
        : `col2im adds it into ${board.label("dx", cell)}.`;
      return [board.equation("dcols", entry, terms.join(" + ")), note];
    }

    function explainWeight(weight) {
      const entries = windows.row(weight % windows.rows);
      const outputs = windows.row(Math.floor(weight / windows.rows));
      board.mark("picked", "dw", [weight]);
      board.mark("window", "w", [weight]);
      board.mark("window", "x", windows.cellsOf(entries));
      board.mark("partner", "dy", outputs);
      const terms = outputs.map(
        (dy, i) => `${board.term("dy", dy)}·${board.term("cols", entries[i])}`,
      );
      const note =
        "A weight's gradient sums, over all windows, dy times the input that the weight met.";
      return [board.equation("dw", weight, terms.join(" + ")), note];
    }

    function explainBias(filter) {
      const outputs = windows.row(filter);
      board.mark("picked", "db", [filter]);
      board.mark("partner", "dy", outputs);
      const sum = outputs.map((dy) => board.term("dy", dy)).join(" + ");
      const note = "A bias was added to every output of its filter, so its gradient is their sum.";
      return [board.equation("db", filter, sum), note];
    }

    function explainInput(cell) {
      board.mark("window", "x", [cell]);
      return windows.explainOverlap(cell, (entry) => outputsAt(board, entry % windows.count));
    }

    const explain = {
      x: explainInput,
      dx: explainInput,
      db: explainBias,
      dy: explainColumn,
      dcols: explainEntry,
      dw: explainWeight,
      w: explainWeight,
    };
    return { pictures, matrices, explain, start: ["dx", board.middle("dx")] };
  },
};

/** Every filter's output cell for one window. */
function outputsAt(board, window) {
  const [filters, height, width] = board.example.y.shape;
  return range(filters, window, height * width);
}
