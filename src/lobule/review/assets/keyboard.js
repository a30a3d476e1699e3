// Keyboard shortcuts. An element with `data-key` is activated by that key.
const KEY_LABELS = { ArrowLeft: "←", ArrowRight: "→", Delete: "Del" };
const KEY_ALIASES = { Backspace: "Delete", "=": "+" };
const REPEATABLE_KEYS = ["ArrowUp", "ArrowDown", "[", "]", "+", "-"];

function activateElement(element) {
  if (element.matches(":disabled") || !element.checkVisibility()) return;
  if (element.matches("textarea")) {
    element.focus();
  } else if (element.matches("select")) {
    element.selectedIndex = (element.selectedIndex + 1) % element.length;
    element.dispatchEvent(new Event("change"));
  } else {
    element.click();
  }
}

// `handlers` maps further keys to functions. Keys are ignored while `isBlocked()` is true.
export function attachShortcuts(handlers, isBlocked) {
  const allHandlers = { ...handlers };
  for (const element of document.querySelectorAll("[data-key]")) {
    const { key } = element.dataset;
    allHandlers[key] = () => activateElement(element);
    if (element.matches("button, a")) {
      const hint = Object.assign(document.createElement("kbd"), { textContent: KEY_LABELS[key] ?? key, ariaHidden: true });
      element.append(hint);
    }
  }
  document.addEventListener("keydown", (event) => {
    if (event.target.matches("textarea, input[type=search]")) {
      if (event.key === "Escape" || (event.key === "Enter" && event.target.type === "search")) {
        event.preventDefault(); // Escape would clear the search.
        event.target.blur();
      }
      return;
    }
    const key = KEY_ALIASES[event.key] ?? (event.key.length === 1 ? event.key.toLowerCase() : event.key);
    // AltGr, which Windows reports as Ctrl+Alt, types brackets on many layouts.
    const hasModifier = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(key);
    const isUndo = key === "z" && !event.altKey && !event.shiftKey;
    if (!(key in allHandlers) || (hasModifier && !isUndo)) return;
    event.preventDefault();
    if (!isBlocked() && (!event.repeat || REPEATABLE_KEYS.includes(key))) allHandlers[key]();
  });
}
