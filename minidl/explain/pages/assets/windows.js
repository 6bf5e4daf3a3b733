// Look-ups that the conv and pool pages share. `example.sources[entry]` is the cell of the padded
// image that im2col copies to that entry of the matrix, and that col2im adds it back into.

class Windows {
  constructor(board) {
    this.board = board;
    this.sources = board.example.sources;
    [this.rows, this.count] = board.example.cols.shape;
  }

  /** The entries of the matrix in one window's column. */
  column(window) {
    return range(this.rows, window, this.count);
  }

  /** The entries of the matrix in one row. */
  row(row) {
    return range(this.count, row * this.count);
  }

  /** The image cells behind some entries. */
  cellsOf(entries) {
    return entries.map((entry) => this.sources[entry]);
  }

  /** The entries that are copies of one image cell. */
  entriesOf(cell) {
    return range(this.sources.length).filter((entry) => this.sources[entry] === cell);
  }

  isPadding(cell) {
    return !this.board.example.isReal[cell];
  }

  /** Hatch the padding in an image and in its matrix. Blank it in the arrays named in `blank`. */
  showPadding(image, matrix, blank) {
    const padding = {
      [image]: this.board.indices(image).filter((cell) => this.isPadding(cell)),
      [matrix]: this.board.indices(matrix).filter((entry) => this.isPadding(this.sources[entry])),
    };
    for (const [name, indices] of Object.entries(padding)) {
      for (const cell of this.board.find(name, indices)) {
        cell.classList.add("padding");
        if (blank.includes(name)) cell.textContent = "";
      }
    }
  }

  /** Show where im2col copies a cell of x. `outputsOf(entry)` are the outputs that read a copy. */
  explainCopies(cell, outputsOf) {
    const entries = this.entriesOf(cell);
    this.board.mark("picked", "x", [cell]);
    this.board.mark("window", "cols", entries);
    this.board.mark("partner", "y", entries.flatMap(outputsOf));
    const note = `It lies in ${windowsText(entries.length)}, and im2col makes one copy for each.`;
    if (this.isPadding(cell)) return [["This cell is padding."], note];
    return [this.board.equation("x", cell, ""), note];
  }

  /** Show the entries of dcols that col2im adds into a cell of dx. */
  explainOverlap(cell, outputsOf) {
    const entries = this.entriesOf(cell);
    this.board.mark("picked", "dx", [cell]);
    this.board.mark("window", "dcols", entries);
    this.board.mark("partner", "dy", entries.flatMap(outputsOf));
    if (this.isPadding(cell)) {
      return [["This cell is padding."], "It is no input, so col2im drops what lands here."];
    }
    const sum = entries.map((entry) => this.board.term("dcols", entry)).join(" + ");
    const note = entries.length
      ? `This cell lies in ${windowsText(entries.length)}. col2im adds an entry from each.`
      : "No window covers this cell, so it gets no gradient.";
    return [this.board.equation("dx", cell, sum), note];
  }
}

function windowsText(count) {
  return count === 1 ? "1 window" : `${count} windows`;
}
