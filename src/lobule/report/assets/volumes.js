// Decodes the data that viewer.py embeds, and colors the labels. viewer.js follows in the same module.
const settings = JSON.parse(document.getElementById("viewer-settings").textContent);
const { bits } = settings;
const SER_BITS = 7;
const BREAST_BITS = bits.right | bits.left;

// The overlay palette: transparent, a color for each SER class, then lesion, FGT and breast.
const PALETTE = [[0, 0, 0, 0], ...settings.serColors, [255, 170, 40, 255], settings.fgtColor, [111, 224, 255, 255]];
const [LESION_INDEX, FGT_INDEX, BREAST_INDEX] = [1, 2, 3].map((offset) => settings.serColors.length + offset);
// NiiVue's label colormaps fade thin lines, so a continuous one is used, with this many values for each color.
const PALETTE_STEP = 16;

function createOverlayColormap() {
  const I = [...Array(256).keys()];
  const getChannel = (channel) => I.map((value) => (PALETTE[Math.round(value / PALETTE_STEP)] ?? PALETTE[0])[channel]);
  return { R: getChannel(0), G: getChannel(1), B: getChannel(2), A: getChannel(3), I };
}

function decodeBase64(script) {
  const text = atob(script.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Blob([bytes]);
}

function decompressScript(id) {
  const stream = decodeBase64(document.getElementById(id)).stream();
  return new Response(stream.pipeThrough(new DecompressionStream("gzip")));
}

async function loadNiivue() {
  const textContent = await decompressScript("niivue-bundle").text();
  document.head.append(Object.assign(document.createElement("script"), { textContent }));
  return window.niivue;
}

async function decodeVolume(name, voxelCount) {
  const volume = new Uint8Array(voxelCount);
  let offset = 0;
  for (const strip of document.querySelectorAll(`script[data-image="${name}"]`)) {
    const bitmap = await createImageBitmap(decodeBase64(strip), { colorSpaceConversion: "none" });
    const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d", { willReadFrequently: true });
    context.drawImage(bitmap, 0, 0);
    const { data } = context.getImageData(0, 0, bitmap.width, bitmap.height);
    for (let i = 0; i < data.length; i += 4) volume[offset++] = data[i];
  }
  return volume;
}

// `strides` are the offsets of a voxel's in-plane neighbors. Without any, as in 3D, lesions are filled.
function fillOverlay(overlay, labels, enabled, strides) {
  const isEdge = (i, bit) => strides.some((stride) => !(labels[i - stride] & bit && labels[i + stride] & bit));
  overlay.fill(0);
  for (let i = 0; i < labels.length; i++) {
    const label = labels[i];
    if (!label) continue;
    let index = 0;
    if (enabled.ser && label & SER_BITS) index = label & SER_BITS;
    else if (enabled.lesions && label & bits.lesion && (!strides.length || isEdge(i, bits.lesion))) index = LESION_INDEX;
    else if (enabled.fgt && label & bits.fgt) index = FGT_INDEX;
    else if (enabled.breast && label & BREAST_BITS && isEdge(i, BREAST_BITS)) index = BREAST_INDEX;
    overlay[i] = index * PALETTE_STEP;
  }
}

function describeLabel(label) {
  const side = label & bits.left ? "left breast" : label & bits.right ? "right breast" : "";
  const tissue = label & bits.lesion ? "lesion" : label & bits.fgt ? "fibroglandular" : "";
  return [side, tissue].filter(Boolean).join(", ");
}
