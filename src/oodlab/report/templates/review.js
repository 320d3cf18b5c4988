// Only the visible rows of the grid are in the document. Names enter it as text nodes and properties, never as HTML.
const ROW_HEIGHT = 232, MIN_COLUMN_WIDTH = 156, OVERSCAN_ROW_COUNT = 2;
const MARKS = ["", "id", "ood"]; // stored as one digit per image
const STORAGE_KEY = `oodlab-review-${document.body.dataset.pageId}`;

const getElement = (id) => document.getElementById(id);
const formatCount = (count) => count.toLocaleString("en-US");
const viewport = getElement("viewport"), grid = getElement("grid");
const filters = ["verdict", "class", "mark", "text"].map((name) => getElement(`${name}-filter`));

const images = readRecords(".image-data").map((image) => ({ ...image, mark: "" }));
images.sort((a, b) => (a.p_value ?? 2) - (b.p_value ?? 2) || a.score - b.score);
const readableImages = images.filter((image) => image.verdict !== "unreadable");
const trainingImages = new Map(readRecords(".training-image-data").map((image) => [image.row, image]));
const labels = [...new Set(readableImages.map((image) => image.label))].sort();
const undoStack = [];
let shownImages = [], selectedIndex = 0, columnCount = 1, renderedRange = "";

function readRecords(selector) {
  return Array.from(document.querySelectorAll(selector), (element) => {
    const record = JSON.parse(element.textContent);
    element.textContent = ""; // frees the memory
    return record;
  });
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const createLine = (text, className = "") => createElement("div", { className: `line ${className}`, title: text }, text);

function createThumbnail({ thumbnail, path }) {
  if (!thumbnail) return createElement("div", { className: "thumbnail" }, "No picture");
  return createElement("img", { className: "thumbnail", src: `data:image/jpeg;base64,${thumbnail}`, alt: path });
}

function createVerdictRow({ verdict, p_value }) {
  const pValueText = p_value === null ? "" : `p = ${p_value.toPrecision(2)}`;
  const verdictText = createElement("span", { className: `verdict ${verdict}` }, verdict);
  return createElement("div", { className: "row" }, verdictText, createElement("span", { className: "muted" }, pValueText));
}

function createCard(image, index) {
  const buttons = ["id", "ood"].map((mark) => {
    const onclick = () => setMarks([image], image.mark === mark ? "" : mark);
    const state = { ariaPressed: image.mark === mark, disabled: image.verdict === "unreadable" };
    return createElement("button", { className: mark, tabIndex: -1, onclick, ...state }, mark.toUpperCase());
  });
  const card = createElement(
    "article",
    { className: `card ${image.mark}`, ariaCurrent: index === selectedIndex, onclick: () => selectImage(index) },
    createThumbnail(image),
    createVerdictRow(image),
    createLine(image.name, "name"),
    createElement("div", { className: "row" }, ...buttons),
  );
  card.title = image.reason ?? "";
  return card;
}

function createNeighborFigure([row, similarity]) {
  const image = trainingImages.get(row);
  const lines = [createLine(image.label), createLine(`similarity ${similarity.toFixed(2)}`, "muted")];
  const path = createElement("div", { className: "muted" }, image.path);
  return createElement("figure", {}, createThumbnail(image), createElement("figcaption", {}, ...lines, path));
}

function renderDetails(image) {
  const createSection = (title, content) => createElement("section", {}, createElement("h3", {}, title), content);
  const parts = image ? [createThumbnail(image), createElement("h2", { title: image.path }, image.name)] : [];
  if (image?.label != null) {
    const flag = image.likely_wrong ? ", likely wrong" : "";
    const prediction = `${image.label} (${Math.round(100 * image.confidence)}%${flag}) · score ${image.score.toPrecision(3)}`;
    parts.push(createElement("div", {}, createVerdictRow(image), prediction));
  }
  if (image?.reason) {
    const causes = image.reason.split("; ").map((cause) => createElement("li", {}, cause));
    parts.push(createSection("Reason", createElement("ul", {}, ...causes)));
  }
  if (image?.neighbors.length) {
    const figures = createElement("div", { className: "neighbors" }, ...image.neighbors.map(createNeighborFigure));
    parts.push(createSection("Nearest training images", figures));
  }
  getElement("details").replaceChildren(...parts);
}

function renderGrid(isForced) {
  columnCount = Math.max(1, Math.floor(grid.clientWidth / MIN_COLUMN_WIDTH));
  const rowCount = Math.ceil(shownImages.length / columnCount);
  const visibleRowCount = Math.ceil(viewport.clientHeight / ROW_HEIGHT) + 2 * OVERSCAN_ROW_COUNT;
  const topRow = Math.floor(viewport.scrollTop / ROW_HEIGHT) - OVERSCAN_ROW_COUNT;
  const firstRow = Math.max(0, Math.min(topRow, rowCount - visibleRowCount));
  const start = firstRow * columnCount, stop = start + visibleRowCount * columnCount;
  if (!isForced && renderedRange === `${start} ${stop}`) return;
  renderedRange = `${start} ${stop}`;
  Object.assign(grid.style, {
    gridTemplateColumns: `repeat(${columnCount}, minmax(0, 1fr))`,
    gridAutoRows: `${ROW_HEIGHT}px`,
    height: `${rowCount * ROW_HEIGHT + 12}px`,
    paddingTop: `${firstRow * ROW_HEIGHT}px`,
  });
  grid.replaceChildren(...shownImages.slice(start, stop).map((image, offset) => createCard(image, start + offset)));
}

function selectImage(index, scrollsIntoView = false) {
  selectedIndex = Math.max(0, Math.min(index, shownImages.length - 1));
  renderGrid(true);
  renderDetails(shownImages[selectedIndex]);
  if (!scrollsIntoView) return;
  const top = Math.floor(selectedIndex / columnCount) * ROW_HEIGHT;
  viewport.scrollTop = Math.min(top, Math.max(viewport.scrollTop, top + ROW_HEIGHT + 12 - viewport.clientHeight));
  renderGrid(false);
}

function applyFilters() {
  const [verdict, labelIndex, mark, text] = filters.map((filter) => filter.value);
  const normalizeText = (value) => value.normalize().toLowerCase(), query = normalizeText(text.trim());
  shownImages = images.filter((image) =>
    (!verdict || image.verdict === verdict)
    && (!labelIndex || image.label === labels[labelIndex])
    && (!mark || (image.verdict !== "unreadable" && (image.mark || "unmarked") === mark))
    && (!query || normalizeText(`${image.name}\n${image.label ?? ""}\n${image.reason ?? ""}`).includes(query)));
  const countMarks = (value) => formatCount(images.filter((image) => image.mark === value).length);
  getElement("mark-counts").textContent = `Marked: ${countMarks("id")} ID, ${countMarks("ood")} OOD`;
  getElement("shown-count").textContent = `${formatCount(shownImages.length)} shown`;
  getElement("no-match").hidden = shownImages.length > 0;
  getElement("undo").disabled = !undoStack.length;
  selectImage(selectedIndex);
}

function accessStorage(operation) {
  try {
    return operation(localStorage);
  } catch {
    getElement("storage-warning").hidden = false;
  }
}

function loadMarks() {
  const digits = accessStorage((storage) => storage.getItem(STORAGE_KEY));
  if (digits) images.forEach((image, index) => (image.mark = MARKS[digits[index]] ?? ""));
  applyFilters();
}

function storeMarks() {
  accessStorage((storage) => storage.setItem(STORAGE_KEY, images.map((image) => MARKS.indexOf(image.mark)).join("")));
  applyFilters();
}

function setMarks(targets, mark) {
  const changed = targets.filter((image) => image.verdict !== "unreadable" && image.mark !== mark);
  if (changed.length) undoStack.push(changed.map((image) => [image, image.mark]));
  for (const image of changed) image.mark = mark;
  storeMarks();
}

function undoMarks() {
  const changes = undoStack.pop() ?? [];
  for (const [image, mark] of changes) image.mark = mark;
  storeMarks();
  if (changes.length && shownImages.includes(changes[0][0])) selectImage(shownImages.indexOf(changes[0][0]), true);
}

function markSelectedImage(mark) {
  const index = selectedIndex, image = shownImages[index];
  if (!image) return;
  setMarks([image], mark);
  selectImage(mark && shownImages[index] === image ? index + 1 : index, true); // the mark filter may have removed it
}

// Every readable image gets a row. The marked ones alone would bias a calibration toward low scores.
function saveMarks() {
  const rows = readableImages.map((image) => `"${image.csv_path.replaceAll('"', '""')}",${image.mark}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeffpath,mark\r\n", ...rows], { type: "text/csv" }));
  createElement("a", { href, download: "marks.csv" }).click();
}

const ACTION_BY_KEY = {
  i: () => markSelectedImage("id"),
  o: () => markSelectedImage("ood"),
  u: () => markSelectedImage(""),
  z: undoMarks,
  "/": () => getElement("text-filter").focus(),
  arrowleft: () => selectImage(selectedIndex - 1, true),
  arrowright: () => selectImage(selectedIndex + 1, true),
  arrowup: () => selectImage(selectedIndex - columnCount, true),
  arrowdown: () => selectImage(selectedIndex + columnCount, true),
  home: () => selectImage(0, true),
  end: () => selectImage(Infinity, true),
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.target.matches("input") && (key === "enter" || key === "escape")) event.target.blur();
  // A closed select keeps its arrow keys. Letters mark images, and must not change its value.
  const isForControl = event.target.matches("input") || (event.target.matches("select") && key.length > 1);
  if (isForControl || event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z") || !ACTION_BY_KEY[key]) return;
  event.preventDefault();
  if (event.target.matches("select")) event.target.blur();
  ACTION_BY_KEY[key]();
});
addEventListener("storage", loadMarks); // from another tab of this page
viewport.addEventListener("scroll", () => renderGrid(false));
new ResizeObserver(() => renderGrid(false)).observe(viewport);
for (const filter of filters) {
  filter.addEventListener("input", () => {
    selectedIndex = viewport.scrollTop = 0;
    applyFilters();
  });
}
for (const mark of ["id", "ood"]) {
  getElement(`mark-all-${mark}`).onclick = () => setMarks(shownImages.filter((image) => !image.mark), mark);
}
getElement("undo").onclick = undoMarks;
getElement("save").onclick = saveMarks;
getElement("class-filter").append(...labels.map((label, index) => new Option(label, index)));
const verdictCounts = Object.entries(Object.groupBy(images, (image) => image.verdict))
  .map(([verdict, group]) => `${formatCount(group.length)} ${verdict}`);
getElement("summary").textContent = `${verdictCounts.join(" · ")} · lowest p-value first`;
loadMarks();
