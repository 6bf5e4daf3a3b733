// The two views of upsampling. `example.shares` is a matrix with a row for each input cell and a
// column for each output cell. It holds how much of that input goes into that output.

class Shares {
  constructor(board) {
    this.board = board;
    [this.inputs, this.outputs] = board.example.shares.shape;
    this.channel = 0; // the last one that was pointed at, since the matrix serves them all
  }

  /** The links of an output cell: each is an entry of the matrix and an input cell. */
  ofOutput(output) {
    this.channel = Math.floor(output / this.outputs);
    const cells = range(this.inputs, this.channel * this.inputs);
    return this.links(range(this.inputs, output % this.outputs, this.outputs), cells);
  }

  /** The links of an input cell. */
  ofInput(input) {
    this.channel = Math.floor(input / this.inputs);
    const cells = range(this.outputs, this.channel * this.outputs);
    return this.links(range(this.outputs, (input % this.inputs) * this.outputs), cells);
  }

  links(entries, cells) {
    const links = entries.map((entry, i) => ({ entry, cell: cells[i] }));
    return links.filter(({ entry }) => this.board.value("shares", entry) !== 0);
  }

  /** Mark a cell of the array `name` and its links into the array `other`. Returns their sum. */
  mark(name, index, other, links) {
    this.board.mark("picked", name, [index]);
    this.board.mark(
      "partner",
      "shares",
      links.map((link) => link.entry),
    );
    this.board.mark(
      "window",
      other,
      links.map((link) => link.cell),
    );
    const product = ({ entry, cell }) =>
      `${this.board.term("shares", entry)}·${this.board.term(other, cell)}`;
    return links.map(product).join(" + ");
  }
}

const views = {
  forward(board) {
    const shares = new Shares(board);
    const pictures = picturesRow(
      board.images("x", "Input x", ["channel"]),
      "→",
      board.images("y", "Output y", ["channel"]),
    );
    const matrices = productLayout(
      "Upsampling is linear too. A column holds each input's share in one output cell.",
      board.matrix("x", "x as rows"),
      board.matrix("shares", "shares"),
      board.matrix("y", "y = x @ shares"),
    );

    function explainOutput(output) {
      const links = shares.ofOutput(output);
      const note =
        links.length === 1
          ? `A copy of ${board.label("x", links[0].cell)}.`
          : `A blend of ${links.length} input cells. The nearer a cell, the larger its share.`;
      return [board.equation("y", output, shares.mark("y", output, "x", links)), note];
    }

    function explainInput(input) {
      const links = shares.ofInput(input);
      shares.mark("x", input, "y", links);
      return [board.equation("x", input, ""), `Output cells that read it: ${links.length}.`];
    }

    const explain = {
      y: explainOutput,
      shares: (entry) => explainOutput(shares.channel * shares.outputs + (entry % shares.outputs)),
      x: explainInput,
    };
    return { pictures, matrices, explain, start: ["y", board.middle("y")] };
  },

  backward(board) {
    const shares = new Shares(board);
    const pictures = picturesRow(
      board.images("dx", "Gradient dx", ["channel"]),
      "←",
      board.images("dy", "Incoming gradient dy", ["channel"]),
    );
    const matrices = productLayout(
      "The same shares, read along the rows: an input collects from the outputs that read it.",
      board.matrix("dx", "dx = dy @ shares.T"),
      board.matrix("shares", "shares"),
      board.matrix("dy", "dy as rows"),
    );

    function explainInput(input) {
      const sum = shares.mark("dx", input, "dy", shares.ofInput(input));
      const note =
        "A cell that was used many times gets the sum of those gradients, each times its share.";
      return [board.equation("dx", input, sum), note];
    }

    function explainOutput(output) {
      shares.mark("dy", output, "dx", shares.ofOutput(output));
      return [
        board.equation("dy", output, ""),
        "It goes back to the cells that made it, in the same shares.",
      ];
    }

    const explain = {
      dx: explainInput,
      shares: (entry) =>
        explainInput(shares.channel * shares.inputs + Math.floor(entry / shares.outputs)),
      dy: explainOutput,
    };
    return { pictures, matrices, explain, start: ["dx", board.middle("dx")] };
  },
};
