export const $ = (id) => document.getElementById(id);

// Strings among the children become text nodes, so nothing that a user or a server says is ever read as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const title = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
