// Requested, allocated and reserved bytes by event.

const PLOT = { left: 64, top: 24, bottom: 22 };
const HEADROOM = 4; // a capacity further above the lines than this would flatten them

class Timeline extends Chart {
  height = 250;

  constructor(section, data) {
    const bounds = [...data.levels[0].bytes.map((_, point) => point * data.stride), data.events];
    super(section, bounds, 8 * data.stride);
    this.data = data;
    this.floor = this.height - PLOT.bottom;
    this.failuresAt = new Map(
      data.failures.map((event, at) => [this.itemAt(event), data.failureCounts[at]]),
    );
  }

  x(event) {
    return PLOT.left + ((event - this.low) / this.span) * (this.width - PLOT.left);
  }

  y(size) {
    return this.floor - (size / this.ceiling) * (this.floor - PLOT.top);
  }

  valueAt(x) {
    return this.low + clamp((x - PLOT.left) / (this.width - PLOT.left), 0, 1) * this.span;
  }

  placeOf(event) {
    return [this.x(event), PLOT.top];
  }

  shade(low, high) {
    this.pen.fillRect(this.x(low), PLOT.top, this.x(high) - this.x(low), this.floor - PLOT.top);
  }

  /** For each column of pixels, the most bytes in it, so that no peak is lost between pixels. */
  columns(bytes) {
    const highs = [];
    for (let x = PLOT.left; x < this.width; x++) {
      const end = this.valueAt(x + 1);
      let high = 0;
      for (let at = this.itemAt(this.valueAt(x)); at < this.items && this.bounds[at] < end; at++) {
        high = Math.max(high, bytes[at]);
      }
      highs.push(high);
    }
    return highs;
  }

  paint() {
    const { levels, capacity } = this.data;
    const columns = levels.map((level) => this.columns(level.bytes));
    const peak = Math.max(1, ...columns[0]);
    const showsCapacity = capacity !== null && capacity <= HEADROOM * peak;
    this.ceiling = Math.max(peak, showsCapacity ? capacity : 0) * 1.02;
    this.paintAxes();
    levels.forEach(({ colour }, at) => this.paintLevel(columns[at], colour, !levels[at + 1]));
    if (showsCapacity) {
      const y = Math.round(this.y(capacity));
      this.rule(PLOT.left, y, this.width, y, "failure", 1.5, [6, 4]);
    }
    this.paintMarks();
  }

  paintAxes() {
    const sizeStep = 2 ** Math.max(Math.ceil(Math.log2(this.ceiling / 7)), 0);
    for (let size = 0; size <= this.ceiling; size += sizeStep) {
      const y = Math.round(this.y(size)) + 0.5;
      this.rule(PLOT.left, y, this.width, y, "rule");
      this.write(formatSize(size), PLOT.left - 8, y, "faint", "right");
    }
    const room = this.pen.measureText(formatCount(Math.ceil(this.high))).width;
    const least = Math.max((this.span * (room + 40)) / Math.max(this.width - PLOT.left, 1), 1);
    const decade = 10 ** Math.floor(Math.log10(least));
    const step = [1, 2, 5, 10].find((times) => times * decade >= least) * decade;
    for (let event = Math.ceil(this.low / step) * step; event < this.high; event += step) {
      const x = Math.round(this.x(event)) + 0.5;
      this.rule(x, this.floor, x, this.floor + 4, "faint");
      if (x + room / 2 < this.width) this.write(formatCount(event), x, this.floor + 14, "faint");
    }
  }

  paintLevel(columns, colour, isFront) {
    const { pen } = this;
    const line = new Path2D();
    columns.forEach((size, at) => {
      line.lineTo(PLOT.left + at, this.y(size));
      line.lineTo(PLOT.left + at + 1, this.y(size));
    });
    const area = new Path2D(line);
    area.lineTo(this.width, this.floor);
    area.lineTo(PLOT.left, this.floor);
    pen.fillStyle = pen.strokeStyle = this.colour(colour);
    pen.globalAlpha = isFront ? 0.8 : Number(this.colour("wash"));
    pen.fill(area);
    pen.globalAlpha = 1;
    pen.lineWidth = 1.25;
    pen.lineJoin = "round";
    pen.stroke(line);
  }

  paintMarks() {
    const { pen, data } = this;
    const isSeen = (event) => event + 1 > this.low && event < this.high;
    const xOf = (event) => clamp(Math.round(this.x(event + 0.5)), PLOT.left, this.width - 1) + 0.5;
    if (isSeen(data.explained)) {
      const x = xOf(data.explained);
      const isLeft = x > PLOT.left + 50;
      this.rule(x, 2, x, this.floor, "ink", 1, [2, 3]);
      this.write("verdict", x + (isLeft ? -8 : 8), 7, "ink", isLeft ? "right" : "left");
    }
    pen.fillStyle = this.colour("failure");
    for (const x of new Set(data.failures.filter(isSeen).map(xOf))) {
      pen.fill(new Path2D(`M${x - 5} ${PLOT.top - 10} h10 l-5 9 z`));
    }
  }

  paintCursor() {
    const x = Math.round(this.x(this.middleOf(this.cursor))) + 0.5;
    this.rule(x, PLOT.top, x, this.floor, "ink");
  }

  describe(point) {
    const [first, last] = [this.bounds[point], this.bounds[point + 1] - 1].map(formatCount);
    const title = first === last ? `After event ${first}` : `Highest in events ${first} to ${last}`;
    const lines = this.data.levels.map((level) => amount(level, point));
    const failures = this.failuresAt.get(point);
    if (failures) {
      const words = failures > 1 ? `${formatCount(failures)} allocations` : "An allocation";
      lines.push(element("b", "failed", `${words} failed`));
    }
    return [element("b", "", title), ...lines];
  }

  describeView() {
    const [first, last] = [Math.floor(this.low), Math.ceil(this.high) - 1].map(formatCount);
    return `events ${first} to ${last}`;
  }
}
