// Small helpers for making elements and their text.

export const $ = (id) => document.getElementById(id);

// Strings among the children become text nodes, so that nobody's text is ever read as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Shows a text in an element, or hides the element if there is none. Writing the same text again
// would undo a selection, and have a screen reader repeat it.
export function showText(node, text) {
  node.hidden = !text;
  if (node.textContent !== (text ?? "")) node.textContent = text;
}

// The first click of a double click may change what the second would do, so only it counts.
export function onSingleClick(button, action) {
  button.onclick = (event) => {
    event.preventDefault();
    if (event.detail <= 1) action();
  };
}

export const title = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

// There may be hundreds of models or adapters.
export function someOf(names, count = names.length) {
  const first = names.slice(0, 3).join(", ");
  if (count <= 3) return first;
  return `${first} and ${count - 3} more`;
}
