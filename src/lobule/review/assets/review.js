// The state of the review page, and the commands that change it.
import { ConflictError, getJson, postJson } from "./api.js";
import { CaseList } from "./case_list.js";
import { attachShortcuts } from "./keyboard.js";
import { Stage } from "./stage.js";
import { attachTools } from "./tools.js";

const NOTE_DELAY_MS = 300;
const ZOOM_FACTOR = 1.3;
const KIND_LABELS = { lesions: "Lesions", breast: "Breast", fgt: "FGT" };
const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const stage = new Stage(ui.stage);
const projectionStage = new Stage(ui.projection);
const { cases, commonWarnings } = await getJson("cases");
const caseList = new CaseList(cases, { select: ui.cases, search: ui.search, progress: ui.progress });

let current = null; // The server's description of the open case.
let displayed = null; // The slice on the stage: {axis, index, lesions}.
let axis = 0;
let indices = [0]; // The requested slice on each axis.
let selectedLesionId = null;
let isNavigating = false;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function showMessage(text, isError = false) {
  Object.assign(ui.message, { textContent: text, className: isError ? "error" : "" });
}

// Commands run one at a time, in order. `aria-busy` is true while any is pending.
let queue = Promise.resolve();
let pendingCount = 0;
function enqueueCommand(command, errorPrefix = "Not saved") {
  document.body.ariaBusy = ++pendingCount > 0;
  queue = queue
    .then(command)
    .catch(async (error) => {
      const isConflict = error instanceof ConflictError;
      showMessage(`${errorPrefix}: ${error.message}.${isConflict ? " Check the case and repeat." : ""}`, true);
      if (isConflict) await refreshCase();
    })
    .catch((error) => showMessage(error.message, true))
    .finally(() => (document.body.ariaBusy = --pendingCount > 0));
  return queue;
}

// Display

function setOptions(select, values, defaultValue, labels = {}) {
  const value = values.includes(select.value) ? select.value : defaultValue;
  select.replaceChildren(...values.map((item) => new Option(labels[item] ?? item, item, false, item === value)));
}

function showReview({ review, note }) {
  if (ui.note.value === current.note) ui.note.value = note;
  // If there is unsaved text and another tab has changed the note, keep both.
  else if (note !== current.note) ui.note.value = `${note}\n${ui.note.value}`.trim();
  Object.assign(current, { review, note });
  Object.assign(ui.review, { textContent: review || "unreviewed", className: review });
  ui.reopen.disabled = !review;
  caseList.setReview(current.name, review);
}

async function showCase(description) {
  const { name, view, error, edits, warnings, flushError } = description;
  const isNewCase = current?.name !== name || !current.view !== !view;
  if (isNewCase) ui.note.value = description.note;
  current = { ...description, note: isNewCase ? description.note : current.note };
  showReview(description);
  const { url } = caseList.casesByName.get(name);
  ui.name.textContent = name;
  Object.assign(ui.report, { hidden: !url, href: `files/${url}report.html` });
  ui.stage.hidden = ui.toolbar.disabled = ui.display.disabled = !view;
  ui.unavailable.hidden = Boolean(view);
  ui.accept.disabled = !view;
  Object.assign(ui.undo, { disabled: !view || !edits.length, title: edits.at(-1) ?? "" });
  ui.summary.replaceChildren(...(view?.summary ?? []).map((text) => createElement("li", {}, text)));
  const isCommon = (text) => commonWarnings.some((warning) => text.includes(warning.text));
  const texts = [...(flushError ? [`The tables and reports are not up to date: ${flushError}`] : []), ...warnings];
  texts.sort((a, b) => isCommon(a) - isCommon(b));
  ui.warnings.replaceChildren(...texts.map((text) => createElement("li", { className: isCommon(text) ? "common" : "" }, text)));
  document.body.classList.toggle("is-mri", view?.planes.length === 3);
  ui.projection.hidden = !view?.projection;
  if (isNewCase) {
    displayed = selectedLesionId = null;
    ui.stage.dataset.stale = true;
    showLesions();
  }
  if (!view) {
    ui.unavailable.querySelector("p").textContent = `This case cannot be shown: ${error}`;
    const thumbnail = ui.unavailable.querySelector("img");
    thumbnail.hidden = !url;
    if (url) thumbnail.src = `files/${url}thumbnail.jpg`;
    return;
  }
  if (view.projection) {
    projectionStage.setPlane(view.projection);
    projectionStage.showSlice(view.projection);
  }
  if (isNewCase) {
    axis = view.axis;
    indices = [...view.indices];
    setOptions(ui.image, view.images, view.images.includes("Subtraction") ? "Subtraction" : view.images[0]);
    setOptions(ui.kind, view.kinds, view.kinds[0], KIND_LABELS);
    if (!view.kinds.includes("lesions")) ui.tissue.checked = true;
  }
  await loadSlice();
}

async function loadSlice() {
  const address = { axis, index: indices[axis] };
  const slice = await getJson("slice", { case: current.name, image: ui.image.value, ...address });
  if (slice.version !== current.version) return refreshCase(); // Another tab has edited the case.
  const plane = current.view.planes[address.axis];
  if (displayed?.axis !== address.axis) stage.setPlane(plane);
  displayed = { ...address, lesions: slice.lesions };
  stage.showSlice(slice);
  delete ui.stage.dataset.stale;
  Object.assign(ui.slice, { max: plane.sliceCount - 1, value: indices[address.axis] });
  ui["slice-control"].hidden = plane.sliceCount === 1;
  ui["slice-number"].value = `${address.index + 1} of ${plane.sliceCount}`;
  for (const button of ui.planes.children) button.ariaPressed = Number(button.dataset.axis) === address.axis;
  showLesions();
}

function showLesions() {
  const lesions = displayed?.lesions ?? [];
  if (!lesions.some(({ id }) => id === selectedLesionId)) selectedLesionId = null;
  const createItem = ({ id, text }) => {
    const properties = { ariaPressed: id === selectedLesionId, onclick: () => showLesion(id) };
    return createElement("li", {}, createElement("button", properties, createElement("b", {}, id), ` ${text}`));
  };
  ui.lesions.replaceChildren(...lesions.map(createItem));
  if (displayed && !lesions.length) ui.lesions.append(createElement("li", { className: "hint" }, "No lesion is outlined."));
  ui["next-lesion"].disabled = !lesions.length;
  ui.remove.disabled = selectedLesionId === null;
  ui.lesions.querySelector("[aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
  stage.highlightLesion(selectedLesionId);
  projectionStage.highlightLesion(selectedLesionId);
}

async function refreshCase() {
  await showCase(await getJson("case", { case: current.name }));
}

// Navigation

let isSlicePending = false;
function requestSlice() {
  if (isSlicePending) return; // Scrolling requests slices faster than they load, and only the last matters.
  isSlicePending = true;
  enqueueCommand(async () => {
    isSlicePending = false;
    if (current.view) await loadSlice();
  }, "Cannot load the slice");
}

function setSliceIndex(index) {
  if (!current?.view) return;
  indices[axis] = Math.min(Math.max(index, 0), current.view.planes[axis].sliceCount - 1);
  requestSlice();
}

function selectLesion(lesionId) {
  selectedLesionId = lesionId;
  showLesions();
}

function showLesion(lesionId) {
  selectLesion(lesionId);
  const lesion = displayed.lesions.find(({ id }) => id === lesionId);
  if (lesion.indices) showVoxel(lesion.indices);
}

function showVoxel(voxelIndices) {
  indices = [...voxelIndices];
  if (stage.zoom > 1) {
    const [row, column] = indices.filter((_, index) => index !== displayed.axis);
    stage.setCenter([column, displayed.axis ? stage.plane.shape[0] - 1 - row : row]);
  }
  requestSlice();
}

async function loadCase(name) {
  await saveNote();
  showMessage("Loading…");
  await showCase(await getJson("case", { case: name }));
  caseList.setCurrent(name);
  history.replaceState(null, "", `#${encodeURIComponent(name)}`);
  showMessage("");
  const nextName = caseList.findUnreviewed() ?? caseList.findAdjacent(1);
  // This fills the server's cache. Any error is reported when that case is opened.
  if (nextName) getJson("case", { case: nextName }).catch(() => {});
}

// Input is ignored until `command` has finished, so that nothing is done to a case before it is visible.
function runNavigation(command, errorPrefix) {
  if (isNavigating) return;
  isNavigating = ui.note.readOnly = true;
  enqueueCommand(command, errorPrefix).then(() => {
    isNavigating = ui.note.readOnly = false;
    caseList.setCurrent(current?.name);
  });
}

function openCase(name) {
  if (name !== undefined) runNavigation(() => loadCase(name), "Cannot change the case");
}

// Changes

async function saveNote() {
  if (!current || ui.note.value === current.note) return;
  const note = ui.note.value;
  const stored = await postJson("note", { case: current.name, note, previous_note: current.note });
  current.note = note;
  showReview(stored);
  showMessage("Saved.");
}

function setStatus(status) {
  runNavigation(async () => {
    await saveNote();
    showReview(await postJson("status", { case: current.name, version: current.version, status }));
    const nextName = status && caseList.findUnreviewed();
    showMessage(status && !nextName ? "Saved. No listed case is unreviewed." : "Saved.");
    if (nextName) await loadCase(nextName);
  });
}

function changeMasks(route, content) {
  if (isNavigating) return;
  showMessage("Saving…");
  return enqueueCommand(async () => {
    const previousIds = displayed.lesions.map(({ id }) => id);
    await showCase(await postJson(route, { case: current.name, version: current.version, ...content }));
    selectLesion(displayed.lesions.find(({ id }) => !previousIds.includes(id))?.id ?? selectedLesionId);
    showMessage("Saved.");
  });
}

function applyAction(action) {
  const brush = action.type === "stroke" ? { kind: ui.kind.value, spherical: ui.spherical.checked } : {};
  return changeMasks("edit", { action: { ...action, ...brush, axis: displayed.axis, index: displayed.index } });
}

function setTool(tool) {
  ui.stage.dataset.tool = tool;
  for (const button of ui.tools.children) button.ariaPressed = button.dataset.tool === tool;
}

// Events

const { isGestureActive } = attachTools(stage, {
  getSettings: () =>
    isNavigating || !displayed ? null : { tool: ui.stage.dataset.tool, brushRadiusPx: ui["brush-size"].valueAsNumber },
  onAction: applyAction,
  onSelect: selectLesion,
});
attachShortcuts(
  {
    ArrowUp: () => setSliceIndex(indices[axis] + 1),
    ArrowDown: () => setSliceIndex(indices[axis] - 1),
    "[": () => ui["brush-size"].stepDown(2),
    "]": () => ui["brush-size"].stepUp(2),
  },
  isGestureActive,
);
const clickHandlers = {
  accept: () => setStatus("accepted"),
  exclude: () => setStatus("excluded"),
  reopen: () => setStatus(""),
  previous: () => openCase(caseList.findAdjacent(-1)),
  next: () => openCase(caseList.findAdjacent(1)),
  undo: () => changeMasks("undo", {}),
  remove: () => {
    applyAction({ type: "remove", lesion_id: selectedLesionId });
    selectLesion(null);
  },
  "next-lesion": () => {
    const index = displayed.lesions.findIndex(({ id }) => id === selectedLesionId);
    showLesion(displayed.lesions[(index + 1) % displayed.lesions.length].id);
  },
  "zoom-in": () => {
    stage.centerSelectedLesion();
    stage.multiplyZoom(ZOOM_FACTOR);
  },
  "zoom-out": () => stage.multiplyZoom(1 / ZOOM_FACTOR),
  "zoom-reset": () => stage.resetZoom(),
  projection: (event) => {
    if (isNavigating) return;
    const [x, y] = projectionStage.getPosition(event);
    selectLesion(Number(event.target.dataset.id) || null);
    const command = async () => showVoxel((await getJson("locate", { case: current.name, x, y })).indices);
    enqueueCommand(command, "Cannot load the slice");
  },
};
for (const [id, handler] of Object.entries(clickHandlers)) ui[id].addEventListener("click", handler);
for (const button of ui.tools.children) button.addEventListener("click", () => setTool(button.dataset.tool));
for (const button of ui.planes.children) {
  button.addEventListener("click", () => {
    axis = Number(button.dataset.axis);
    requestSlice();
  });
}
ui.cases.addEventListener("change", () => openCase(ui.cases.value));
ui.image.addEventListener("change", requestSlice);
ui.kind.addEventListener("change", () => (ui.tissue.checked = ui.kind.value !== "lesions"));
ui.slice.addEventListener("input", () => setSliceIndex(ui.slice.valueAsNumber));
ui.brightness.addEventListener("input", () => ui.stage.style.setProperty("--brightness", ui.brightness.value));
ui.stage.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    if (!displayed || isGestureActive()) return;
    const step = -Math.sign(event.deltaY);
    if (event.ctrlKey || stage.plane.sliceCount === 1) stage.multiplyZoom(1.1 ** step, stage.getPosition(event));
    else setSliceIndex(indices[axis] + step);
  },
  { passive: false },
);
let noteTimer;
ui.note.addEventListener("input", () => {
  clearTimeout(noteTimer);
  noteTimer = setTimeout(() => enqueueCommand(saveNote), NOTE_DELAY_MS);
});
ui.note.addEventListener("change", () => enqueueCommand(saveNote));
addEventListener("beforeunload", (event) => {
  if (ui.message.textContent === "Saving…" || (current && ui.note.value !== current.note)) event.preventDefault();
});

setTool("select");
const requestedName = decodeURIComponent(location.hash.slice(1));
openCase(caseList.casesByName.has(requestedName) ? requestedName : (caseList.findUnreviewed() ?? cases[0]?.name));
