// The table of stacks that stack_tree.py wrote, one stack as a list, and many as a tree.

const [NO_STACK, LEFT_OUT, OLD_WITHOUT_STACK] = [0, 1, 2];
const KINDS = ["native", "library", "own"];
const NATIVE = 0;
const MOST_BRANCHES = 200;
const MOST_OPENED = 150; // the rows that a search opens by itself

class Stacks {
  constructor(data) {
    this.data = data;
  }

  source(stack) {
    return this.data.sources[this.data.source[stack]];
  }

  /** Innermost first. A stack whose frames were left out has its source line in their place. */
  frames(stack) {
    const { call, caller, frame, frames, kinds } = this.data;
    const found = [];
    for (let at = call[stack]; at >= 0; at = caller[at]) {
      found.push({ text: frames[frame[at]], kind: kinds[frame[at]] });
    }
    return found.length ? found : [this.line(stack)];
  }

  /** A stack's source line, as a frame. */
  line(stack) {
    return { text: this.source(stack) || "(no stack)", kind: NATIVE };
  }

  /** Every frame. Where there are Python frames, the native ones show only on request. */
  list(stack) {
    const frames = this.frames(stack);
    const lines = frames.map(({ text, kind }) => element("code", `frame ${KINDS[kind]}`, text));
    if (stack <= OLD_WITHOUT_STACK) return element("div", "stack", ...lines);
    const isWhole = this.data.call[stack] >= 0;
    const remark = isWhole ? "Innermost call first" : "The page had no room for the other frames";
    const heading = element("div", "faint", remark);
    const native = frames.filter(({ kind }) => kind === NATIVE).length;
    if (native && native < frames.length) {
      const box = Object.assign(element("input", ""), { type: "checkbox" });
      heading.append(" ", element("label", "", box, counted(native, "native frame")));
    }
    return element("div", "stack", heading, ...lines);
  }
}

/** Live bytes by call, outermost first. A row's branches are made when it is opened. */
class StackTree {
  /** `onSearch` gets a function that says whether a stack is found, or null if nothing is sought. */
  constructor(section, stacks, onSearch) {
    this.section = section;
    this.stacks = stacks;
    this.search = section.querySelector("input");
    this.depth = section.querySelector("select");
    this.depth.hidden = stacks.data.kinds.every((kind) => kind === NATIVE);
    this.choices = new Map(); // by path: whether the reader has opened or closed that row
    this.search.addEventListener("input", () => {
      this.choices.clear();
      this.draw();
      onSearch(this.query ? this.matcher() : null);
    });
    this.depth.addEventListener("change", () => this.draw());
  }

  get query() {
    return this.search.value.trim().toLowerCase();
  }

  hasQuery({ text }) {
    return Boolean(this.query) && text.toLowerCase().includes(this.query);
  }

  matcher() {
    const known = [false];
    const { stacks } = this;
    const search = (stack) =>
      [stacks.line(stack), ...stacks.frames(stack)].some((f) => this.hasQuery(f));
    return (stack) => (known[stack] ??= search(stack));
  }

  /** `holders` are rows of a stack, its bytes and its blocks. */
  load(holders) {
    const rows = holders.map(([stack, bytes, blocks]) => ({ stack, bytes, blocks }));
    const byStack = Map.groupBy(rows, ({ stack }) => stack);
    this.holders = [...byStack].map(([stack, group]) => ({ stack, ...totalsOf(group) }));
    this.draw();
  }

  /** The chosen kind of frames and those that are sought. A stack with none has its source line. */
  path(stack) {
    const frames = this.stacks.frames(stack).reverse();
    const isChosen = ({ kind }) => this.depth.hidden || kind >= Number(this.depth.value);
    const kept = frames.filter((frame) => isChosen(frame) || this.hasQuery(frame));
    const line = this.stacks.line(stack);
    return frames.some(isChosen) ? kept : [line, ...kept.filter(({ text }) => text !== line.text)];
  }

  draw() {
    const total = sum(this.holders.map(({ bytes }) => bytes));
    const isFound = this.query ? this.matcher() : () => true;
    const paths = this.holders
      .filter(({ stack }) => isFound(stack))
      .map((holder) => ({ ...holder, frames: this.path(holder.stack) }));
    const { bytes, blocks } = totalsOf(paths);
    const found = `${formatSize(bytes)} in ${counted(blocks, "block")}`;
    this.section.querySelector(".found").textContent = this.query
      ? `${found}, of ${formatSize(total)}, with such a frame. The map shows them in full colour.`
      : `${found}, outermost call first.`;
    this.total = total;
    this.opened = 0;
    this.section.querySelector(".tree").replaceChildren(...this.branches(paths, 0, ""));
  }

  /** The rows for paths that share their first `depth` frames, which `above` names. */
  branches(paths, depth, above) {
    const groups = [...Map.groupBy(paths, ({ frames }) => frames[depth]?.text).values()]
      .map((group) => ({ paths: group, ...totalsOf(group) }))
      .sort((a, b) => b.bytes - a.bytes);
    const rows = groups.slice(0, MOST_BRANCHES).map((group) => this.row(group, depth, above));
    if (groups.length > rows.length) {
      const rest = groups.slice(rows.length);
      const words = `${counted(rest.length, "more call")}, with ${formatSize(totalsOf(rest).bytes)}`;
      rows.push(element("p", "more", `${words}. Search to find one.`));
    }
    return rows;
  }

  /** One row has all the calls up to the next fork. Closed, it shows only the first and the last. */
  row({ paths, bytes, blocks }, depth, above) {
    const { frames } = paths[0];
    const isShared = (at) => paths.every((path) => path.frames[at]?.text === frames[at].text);
    let end = depth;
    while (end < frames.length && isShared(end)) end++;
    const chain = frames.slice(depth, end);
    const lines = chain.map((frame, at) => {
      const isInner = at > 0 && at < chain.length - 1 && !this.hasQuery(frame);
      const content = this.hasQuery(frame) ? element("mark", "", frame.text) : frame.text;
      return element("code", `frame ${KINDS[frame.kind]}${isInner ? " inner" : ""}`, content);
    });
    const inner = lines.filter((line) => line.classList.contains("inner")).length;
    if (inner) lines.splice(1, 0, element("span", "between faint", `… ${counted(inner, "call")}`));
    if (!chain.length) lines.push(element("span", "faint", "in this call itself"));
    const size = element("b", "", formatSize(bytes));
    const figure = element("span", "figure", size, " ", counted(blocks, "block"));
    figure.style.setProperty("--share", `${(100 * bytes) / this.total}%`);
    const content = [figure, element("span", "calls", ...lines)];
    const forks = paths.some((path) => path.frames.length > end);
    if (!forks && !inner) return element("div", "row leaf", ...content);

    const summary = element("summary", "row", ...content);
    const row = element("details", "", summary);
    const name = `${above}\n${frames[depth].text}`;
    const open = (isOpen) => {
      row.open = isOpen;
      if (isOpen && forks && row.children.length === 1) {
        row.append(element("div", "branches", ...this.branches(paths, end, name)));
      }
    };
    summary.addEventListener("click", (event) => {
      event.preventDefault();
      this.choices.set(name, !row.open);
      open(!row.open);
    });
    const isReached = frames.slice(0, end).some((frame) => this.hasQuery(frame));
    const leadsOn = this.query ? !isReached && this.opened++ < MOST_OPENED : 2 * bytes > this.total;
    open(this.choices.get(name) ?? (forks && leadsOn));
    return row;
  }
}

function totalsOf(rows) {
  return {
    bytes: sum(rows.map(({ bytes }) => bytes)),
    blocks: sum(rows.map(({ blocks }) => blocks)),
  };
}
