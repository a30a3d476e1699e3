// Pointer gestures on a stage. Each completed gesture becomes an action of messages.py.
import { createSvgElement, setAttributes } from "./stage.js";

const MIN_DRAG_PX = 4;

// `getSettings` returns {tool, brushRadiusPx}, or null while gestures are disabled.
// `onAction` receives the action, and returns a promise that settles when the result is displayed.
export function attachTools(stage, { getSettings, onAction, onSelect }) {
  const { container, svg } = stage;
  const cursor = createSvgElement("circle");
  svg.append(cursor);
  let gesture = null;

  const isBrush = (tool) => tool === "brush" || tool === "eraser";

  function startGesture(event) {
    const settings = getSettings();
    if (!settings || gesture) return;
    document.activeElement.blur();
    const tool = event.button === 0 && !event.shiftKey ? settings.tool : "select";
    const radius = settings.brushRadiusPx / stage.scale;
    const preview = isBrush(tool)
      ? createSvgElement("polyline", { class: tool, "stroke-width": 2 * radius })
      : createSvgElement("rect");
    svg.append(preview);
    gesture = { tool, radius, preview, startEvent: event, positions: [stage.getPosition(event)] };
    container.setPointerCapture(event.pointerId);
    updateGesture(event);
  }

  function updateGesture(event) {
    if (!stage.plane) return;
    const position = stage.getPosition(event);
    const [x, y] = stage.toUnits(position);
    const settings = getSettings();
    setAttributes(cursor, { cx: x, cy: y, r: isBrush(settings?.tool) ? settings.brushRadiusPx / stage.scale : 0 });
    if (gesture?.startEvent.pointerId !== event.pointerId) return;
    const { tool, positions, preview } = gesture;
    if (tool === "select") {
      stage.setCenter(stage.center.map((value, axis) => value + positions[0][axis] - position[axis]));
    } else if (tool === "box") {
      const [x0, y0] = stage.toUnits(positions[0]);
      setAttributes(preview, { x: Math.min(x0, x), y: Math.min(y0, y), width: Math.abs(x - x0), height: Math.abs(y - y0) });
    } else if (isBrush(tool)) {
      positions.push(position);
      setAttributes(preview, { points: positions.map((vertex) => stage.toUnits(vertex)).join(" ") });
    }
  }

  async function finishGesture(event) {
    if (gesture?.startEvent.pointerId !== event.pointerId) return;
    const { tool, radius, positions, preview, startEvent } = gesture;
    gesture = null;
    const isDrag = Math.hypot(event.clientX - startEvent.clientX, event.clientY - startEvent.clientY) >= MIN_DRAG_PX;
    if (event.type === "pointerup") {
      if (isBrush(tool)) await onAction({ type: "stroke", positions, radius, erase: tool === "eraser" });
      else if (tool === "point") await onAction({ type: "point", position: positions[0] });
      else if (tool === "box" && isDrag) await onAction({ type: "box", corners: [positions[0], stage.getPosition(event)] });
      else if (!isDrag) onSelect(Number(startEvent.target.dataset.id) || null);
    }
    preview.remove();
  }

  container.addEventListener("pointerdown", startGesture);
  container.addEventListener("pointermove", updateGesture);
  container.addEventListener("pointerup", finishGesture);
  container.addEventListener("pointercancel", finishGesture);
  container.addEventListener("pointerleave", () => setAttributes(cursor, { r: 0 }));
  container.addEventListener("contextmenu", (event) => event.preventDefault());
  return { isGestureActive: () => gesture !== null };
}
