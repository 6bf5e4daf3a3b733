// The two views of a pool. `example.takesPart[entry]` says whether an entry of the columns decides
// its window's output: the winner of a maximum, or any real cell of an average.

class PoolWindows extends Windows {
  constructor(board) {
    super(board);
    this.isMax = board.example.mode === "max";
    this.cells = this.rows / board.example.x.shape[0]; // in one window of one channel
  }

  outputOf(entry) {
    const channel = Math.floor(entry / (this.count * this.cells));
    return channel * this.count + (entry % this.count);
  }

  /** Mark one output, its window and its column. Returns the entries that take part. */
  markWindow(output, [imageName, matrixName, outputName]) {
    const entries = this.column(output % this.count).filter(
      (entry) => this.outputOf(entry) === output,
    );
    this.board.mark("picked", outputName, [output]);
    this.board.mark("window", matrixName, entries);
    this.board.mark("window", imageName, this.cellsOf(entries));
    this.markWinners(entries, imageName, matrixName);
    return entries.filter((entry) => this.board.example.takesPart[entry]);
  }

  markWinners(entries, imageName, matrixName) {
    const winners = entries.filter((entry) => this.isMax && this.board.example.takesPart[entry]);
    this.board.mark("winner", matrixName, winners);
    this.board.mark("winner", imageName, this.cellsOf(winners));
  }
}

const views = {
  forward(board) {
    const windows = new PoolWindows(board);
    const reduction = windows.isMax ? "maximum" : "average";
    const pictures = picturesRow(
      board.images("x", "Input x", ["channel"]),
      "→",
      board.images("y", "Output y", ["channel"]),
    );
    const matrices = productLayout(
      `im2col copies each window into a column. The output is each column's ${reduction}, ` +
        "channel by channel. Padding takes no part.",
      null,
      board.matrix("cols", "cols = im2col(x)"),
      board.matrix("y", `y = each column's ${reduction}`),
    );
    windows.showPadding("x", "cols", ["x", "cols"]);

    function explainOutput(output) {
      const parts = windows.markWindow(output, ["x", "cols", "y"]);
      if (windows.isMax) {
        const winner = board.label("x", windows.cellsOf(parts)[0]);
        const note = "The ringed cell wins its window. Of equal cells, the first wins.";
        return [board.equation("y", output, winner), note];
      }
      const sum = parts.map((entry) => board.term("cols", entry)).join(" + ");
      const note = "The average of the window's real cells. Padding is not counted.";
      return [board.equation("y", output, `(${sum}) / ${board.example.counts[output]}`), note];
    }

    const explain = {
      y: explainOutput,
      cols: (entry) => explainOutput(windows.outputOf(entry)),
      x(cell) {
        windows.markWinners(windows.entriesOf(cell), "x", "cols");
        return windows.explainCopies(cell, (entry) => windows.outputOf(entry));
      },
    };
    return { pictures, matrices, explain, start: ["y", board.middle("y")] };
  },

  backward(board) {
    const windows = new PoolWindows(board);
    const pictures = picturesRow(
      board.images("x", "Input x", ["channel"]),
      "",
      board.images("dx", "dx = col2im(dcols)", ["channel"]),
      "←",
      board.images("dy", "Incoming gradient dy", ["channel"]),
    );
    const rule = windows.isMax
      ? "goes whole to its window's winner"
      : "is shared by its window's cells";
    const matrices = productLayout(
      `Each gradient ${rule}. col2im then adds the columns back into the image.`,
      null,
      board.matrix("dy", "dy as rows"),
      board.matrix("dcols", "dcols"),
    );
    windows.showPadding("x", "cols", ["x"]);
    windows.showPadding("dx", "dcols", ["dx", "dcols"]);

    function explainOutput(output) {
      windows.markWindow(output, ["x", "cols", "y"]);
      const parts = windows.markWindow(output, ["dx", "dcols", "dy"]);
      const division = `${board.term("dy", output)} / ${board.example.counts[output]}`;
      const note = windows.isMax
        ? `All of it goes to ${board.label("dx", windows.cellsOf(parts)[0])}, the winner.`
        : `Each real cell of the window gets ${division} = ${board.term("dcols", parts[0])}.`;
      return [board.equation("dy", output, ""), note];
    }

    function explainInput(cell) {
      board.mark("window", "x", [cell]);
      windows.markWinners(windows.entriesOf(cell), "x", "dcols");
      const [equation, note] = windows.explainOverlap(cell, (entry) => windows.outputOf(entry));
      return [equation, windows.isMax ? `${note} A ring marks a win.` : note];
    }

    const explain = {
      dy: explainOutput,
      dcols: (entry) => explainOutput(windows.outputOf(entry)),
      dx: explainInput,
      x: explainInput,
    };
    // Start where the most windows send a gradient.
    const senders = (cell) =>
      windows.entriesOf(cell).filter((entry) => board.example.takesPart[entry]);
    const busiest = board
      .indices("dx")
      .reduce((a, b) => (senders(b).length > senders(a).length ? b : a));
    return { pictures, matrices, explain, start: ["dx", busiest] };
  },
};
