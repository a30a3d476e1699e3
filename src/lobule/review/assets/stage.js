// A slice with its contours, as SVG. The SVG's unit is that of the image grid (mm or pixels). Positions
// outside this module are (x, y) pixels of the slice, with (0, 0) at the center of the top left one.
const LABEL_SIZE_PX = 15;
const ZOOM_LIMITS = [0.3, 40];

export function createSvgElement(tag, attributes = {}) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  setAttributes(element, attributes);
  return element;
}

export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

export class Stage {
  constructor(container) {
    this.container = container;
    this.svg = createSvgElement("svg", { role: "img" });
    this.image = createSvgElement("image", { x: -0.5, y: -0.5, preserveAspectRatio: "none" });
    this.contours = createSvgElement("g", { class: "contours" });
    this.pixelSpace = createSvgElement("g");
    this.labels = createSvgElement("g", { class: "contours" });
    this.pixelSpace.append(this.image, this.contours);
    this.svg.append(this.pixelSpace, this.labels);
    this.letters = ["left", "right", "top", "bottom"].map((className) =>
      Object.assign(document.createElement("span"), { className }),
    );
    container.append(this.svg, ...this.letters);
    new ResizeObserver(() => this.plane && this.updateViewBox()).observe(container);
  }

  // Screen pixels per SVG unit.
  get scale() {
    return this.svg.getScreenCTM().a;
  }

  setPlane(plane) {
    this.plane = plane;
    const [height, width] = plane.shape;
    setAttributes(this.image, { width, height });
    setAttributes(this.pixelSpace, { transform: `scale(${this.toUnits([1, 1])})` });
    this.letters.forEach((element, index) => (element.textContent = plane.letters[index] ?? ""));
    this.resetZoom();
  }

  showSlice({ image, contours, breast = "", fgt = "" }) {
    setAttributes(this.image, { href: image });
    this.contours.replaceChildren(
      createSvgElement("path", { class: "fgt", d: fgt }),
      createSvgElement("path", { class: "breast", d: breast }),
      ...contours.map(({ id, path }) => createSvgElement("path", { class: "lesion", d: path, "data-id": id })),
    );
    this.labels.replaceChildren(
      ...contours.map(({ id, anchor }) => {
        const [x, y] = this.toUnits(anchor);
        const label = createSvgElement("text", { x, y, dy: "-0.4em" });
        label.textContent = id;
        return label;
      }),
    );
  }

  highlightLesion(lesionId) {
    for (const path of this.contours.querySelectorAll(".lesion")) {
      path.classList.toggle("selected", Number(path.dataset.id) === lesionId);
    }
  }

  centerSelectedLesion() {
    const box = this.contours.querySelector(".selected")?.getBBox();
    if (box?.width) this.setCenter([box.x + box.width / 2, box.y + box.height / 2]);
  }

  toUnits([x, y]) {
    return [x * this.plane.spacing[1], y * this.plane.spacing[0]];
  }

  getPosition(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.pixelSpace.getScreenCTM().inverse());
    return [x, y];
  }

  resetZoom() {
    const [x0, y0, x1, y1] = this.plane.viewBox ?? [0, 0, this.plane.shape[1], this.plane.shape[0]];
    this.size = this.toUnits([x1 - x0, y1 - y0]);
    this.zoom = 1;
    this.setCenter([(x0 + x1 - 1) / 2, (y0 + y1 - 1) / 2]);
  }

  setCenter(position) {
    this.center = position;
    this.updateViewBox();
  }

  // `anchor` is the position that stays fixed on the screen.
  multiplyZoom(factor, anchor = this.center) {
    const zoom = Math.min(Math.max(this.zoom * factor, ZOOM_LIMITS[0]), ZOOM_LIMITS[1]);
    const ratio = this.zoom / zoom;
    this.zoom = zoom;
    this.setCenter(anchor.map((value, axis) => value + (this.center[axis] - value) * ratio));
  }

  updateViewBox() {
    const [x, y] = this.toUnits(this.center);
    const [width, height] = this.size.map((length) => length / this.zoom);
    setAttributes(this.svg, { viewBox: [x - width / 2, y - height / 2, width, height].join(" ") });
    setAttributes(this.labels, { "font-size": LABEL_SIZE_PX / (this.scale || 1) });
  }
}
