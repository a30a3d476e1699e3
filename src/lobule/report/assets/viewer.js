// The controls of the NiiVue viewer. It starts when it is first scrolled into view or used.
const section = document.getElementById("viewer");
const form = section.querySelector("form");
const controls = form.elements;
const statusMessage = section.querySelector("[role=status]");
const planeButtons = section.querySelectorAll(".planes button");
const RENDER_PLANE = 3; // The 3D view, after axial, coronal and sagittal.
const TYPICAL_HEIGHT_MM = 230;

class Viewer {
  static async create() {
    const canvas = section.querySelector("canvas");
    if (!document.createElement("canvas").getContext("webgl2")) throw new Error("this browser has no WebGL 2");
    const [library, nifti] = await Promise.all([loadNiivue(), decompressScript("viewer-labels").arrayBuffer()]);
    const { crosshair, pan } = library.DRAG_MODE;
    const nv = new library.Niivue({
      isRadiologicalConvention: true,
      sagittalNoseLeft: true,
      showAllOrientationMarkers: true,
      isOrientCube: true,
      fontColor: [1, 1, 1, 1],
      fontMinPx: 16,
      crosshairColor: [0.2, 0.35, 0.55, 1],
      crosshairWidthUnit: "mm",
      crosshairGap: 24,
      // With dragMode = pan, NiiVue would use the wheel for zoom instead of slices.
      dragMode: library.DRAG_MODE.none,
      dragAndDropEnabled: false,
      viewModeHotKey: "",
      showLegend: false,
      loadingText: "",
      logLevel: "error",
    });
    // The constructor ignores these two options.
    nv.setMouseEventConfig({ leftButton: { primary: crosshair, withShift: pan }, rightButton: pan, centerButton: pan });
    nv.setTouchEventConfig({ singleTouch: crosshair, doubleTouch: pan });
    await nv.attachToCanvas(canvas, false);
    nv.addColormap("overlay", createOverlayColormap());
    // In 3D, low intensities are transparent. Otherwise they would occlude the lesions.
    nv.addColormap("render", { R: [0, 120, 255], G: [0, 120, 255], B: [0, 120, 255], A: [0, 0, 110], I: [0, 64, 255] });
    const createVolume = (colormap) => library.NVImage.new(nifti.slice(0), "volume.nii", colormap);
    return new Viewer(nv, library.SLICE_TYPE, ...(await Promise.all(["gray", "gray", "overlay"].map(createVolume))));
  }

  constructor(nv, types, labels, image, overlay) {
    Object.assign(this, { nv, labels, image, overlay, plane: settings.plane, decodedVolumes: {} });
    this.sliceTypes = [types.AXIAL, types.CORONAL, types.SAGITTAL, types.RENDER];
    Object.assign(overlay, { cal_min: 0, cal_max: 255 });
    // addVolume would upload each volume before its voxels are set.
    Object.assign(nv, { volumes: [image, overlay], back: image, overlays: [overlay] });
    Object.assign(nv.scene, { renderAzimuth: 180, renderElevation: 25 }); // The anterior view.
    nv.onLocationChange = () => {
      if (controls.lesion) controls.lesion.value = "";
      this.showPosition();
    };
    // NiiVue has no redraw event, and also redraws on its own after a pan or resize.
    const drawScene = nv.drawScene.bind(nv);
    nv.drawScene = () => {
      drawScene();
      this.showLesionLabels();
    };
  }

  // The voxel axis normal to the displayed plane. NiiVue's axes are in RAS order.
  get axis() {
    return 2 - this.plane;
  }

  get voxel() {
    return this.nv.frac2vox(this.nv.scene.crosshairPos);
  }

  toVoxel([x, y, z]) {
    return this.nv.frac2vox(this.nv.mm2frac([-x, -y, z], 0, true));
  }

  async updateVolumes() {
    const name = controls.image.value;
    const labels = this.labels.img;
    const volume = await (this.decodedVolumes[name] ??= decodeVolume(name, labels.length));
    if (name !== controls.image.value) return; // The selection changed during decoding.
    const is3d = this.plane === RENDER_PLANE;
    // In 3D, the chest would occlude the breasts.
    this.image.img.set(is3d ? volume.map((value, i) => (labels[i] ? value : 0)) : volume);
    this.image.colormap = is3d ? "render" : "gray";
    this.overlay.opacity = controls.fgt.checked ? 0.5 : 1;
    const [, columnCount, rowCount] = this.labels.hdr.dims;
    const strides = is3d ? [] : [1, columnCount, columnCount * rowCount].filter((_, axis) => axis !== this.axis);
    fillOverlay(this.overlay.img, labels, Object.fromEntries(new FormData(form)), strides);
    this.nv.opts.sliceType = this.sliceTypes[this.plane];
    for (const button of planeButtons) button.ariaPressed = Number(button.value) === this.plane;
    this.updateWindow();
    this.showPosition();
  }

  updateWindow() {
    const level = controls.level.valueAsNumber;
    const width = controls.width.valueAsNumber;
    Object.assign(this.image, { cal_min: Math.max(0, level - width / 2), cal_max: level + width / 2 });
    this.nv.updateGLVolume();
  }

  // Centers the crosshair, except at zoom 1, which shows the whole slice.
  updateZoom() {
    const { nv } = this;
    const zoom = controls.zoom.valueAsNumber;
    const target = nv.frac2mm(nv.scene.crosshairPos);
    const center = nv.frac2mm([0.5, 0.5, 0.5]);
    // The center of NiiVue's view is (center - pan) / zoom.
    const pan = [0, 1, 2].map((axis) => (zoom > 1 ? center[axis] - zoom * target[axis] : 0));
    nv.scene.volScaleMultiplier = zoom;
    nv.setCrosshairWidth(TYPICAL_HEIGHT_MM / nv.canvas.clientHeight / zoom); // About one pixel.
    nv.setPan2Dxyzmm([...pan, zoom]);
  }

  updateSlice() {
    const step = [0, 0, 0];
    step[this.axis] = controls.slice.valueAsNumber - this.voxel[this.axis];
    this.nv.moveCrosshairInVox(...step);
  }

  async setPlane(plane) {
    this.plane = plane;
    if (plane === RENDER_PLANE && controls.image.length > 1) controls.image.value = "Subtraction";
    await this.updateVolumes();
    this.updateZoom();
  }

  async showLesion(lesionId) {
    this.nv.scene.crosshairPos = this.nv.vox2frac(this.toVoxel(settings.lesionPoints[lesionId]));
    controls.lesion.value = lesionId;
    if (this.plane === RENDER_PLANE) await this.setPlane(settings.plane);
    this.updateZoom();
    this.showPosition();
  }

  // Labels the top edge of the bounding box of each lesion that the slice intersects.
  showLesionLabels() {
    const { nv, axis } = this;
    const isEnabled = this.plane !== RENDER_PLANE && controls.lesions?.checked;
    const elements = Object.entries(isEnabled ? settings.lesionBoxes : {}).flatMap(([lesionId, corners]) => {
      const [first, last] = corners.map((corner) => this.toVoxel(corner));
      const sliceIndex = this.voxel[axis];
      if ((first[axis] - sliceIndex) * (last[axis] - sliceIndex) > 0) return [];
      const verticalAxis = axis === 2 ? 1 : 2;
      const anchor = [0, 1, 2].map((index) => (first[index] + last[index]) / 2);
      anchor[axis] = sliceIndex;
      anchor[verticalAxis] = Math.max(first[verticalAxis], last[verticalAxis]) + 0.5;
      const position = nv.frac2canvasPos(nv.vox2frac(anchor));
      if (!position) return [];
      const element = Object.assign(document.createElement("span"), { textContent: lesionId });
      element.style.left = `${(100 * position[0]) / nv.canvas.width}%`;
      element.style.top = `max(1.2em, ${(100 * position[1]) / nv.canvas.height}%)`;
      return [element];
    });
    section.querySelector(".lesion-labels").replaceChildren(...elements);
  }

  showPosition() {
    controls.slice.disabled = this.plane === RENDER_PLANE;
    if (controls.slice.disabled) {
      controls.count.value = controls.position.value = "";
      return;
    }
    const sliceCount = this.image.dimsRAS[1 + this.axis];
    Object.assign(controls.slice, { max: sliceCount - 1, value: this.voxel[this.axis] });
    controls.count.value = `${this.voxel[this.axis] + 1} of ${sliceCount}`;
    const [x, y, z] = this.nv.frac2mm(this.nv.scene.crosshairPos, 0, true);
    const tissue = describeLabel(this.labels.getValue(...this.voxel));
    const coordinates = `LPS ${[-x, -y, z].map(Math.round).join(", ")} mm`;
    controls.position.value = [tissue, coordinates].filter(Boolean).join(" · ");
  }
}

// Actions run in order, after the viewer has started. `aria-busy` is true while any is pending.
let queue = null;
function enqueueAction(action) {
  section.ariaBusy = true;
  queue ??= startViewer();
  const task = queue.then(async (viewer) => {
    if (viewer) await action(viewer);
    if (task === queue) section.ariaBusy = false;
    return viewer;
  });
  queue = task;
}

async function startViewer() {
  try {
    const viewer = await Viewer.create();
    form.querySelector("fieldset").disabled = false;
    await viewer.setPlane(settings.plane);
    const [firstLesionId] = Object.keys(settings.lesionPoints);
    if (firstLesionId) await viewer.showLesion(firstLesionId);
    statusMessage.hidden = true;
    return viewer;
  } catch (error) {
    statusMessage.textContent = `The viewer cannot run: ${error.message}. The rest of the report is complete.`;
    return null;
  }
}

// A slider emits many events during a drag, so pending updates of one kind are coalesced.
const UPDATE_METHODS = { level: "updateWindow", width: "updateWindow", zoom: "updateZoom", slice: "updateSlice" };
const pendingMethods = new Set();
form.addEventListener("input", ({ target: { name, value } }) => {
  if (name === "lesion") {
    if (value) enqueueAction((viewer) => viewer.showLesion(value));
    return;
  }
  const method = UPDATE_METHODS[name] ?? "updateVolumes";
  if (pendingMethods.has(method)) return;
  pendingMethods.add(method);
  enqueueAction((viewer) => {
    pendingMethods.delete(method);
    return viewer[method]();
  });
});
for (const button of planeButtons) {
  button.addEventListener("click", () => enqueueAction((viewer) => viewer.setPlane(Number(button.value))));
}
for (const button of document.querySelectorAll("button[data-lesion]")) {
  button.hidden = false;
  button.addEventListener("click", () => {
    section.scrollIntoView();
    enqueueAction((viewer) => viewer.showLesion(button.dataset.lesion));
  });
}
statusMessage.textContent = "Loading…";
new IntersectionObserver((entries, observer) => {
  if (!entries.some((entry) => entry.isIntersecting)) return;
  observer.disconnect();
  enqueueAction(() => {});
}).observe(section.querySelector(".stage"));
