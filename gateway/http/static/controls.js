// The form's field for an option that is not a file: its label, its control and its help.
import { element, someOf, title } from "./dom.js";

const LABELS = { use_lora: "LoRAs" };
// The server's help for these speaks of the commands.
const HELP = {
  seed: "The same seed gives the same result.",
  format: "The kind of file.",
  priority: "Who goes first in the queue.",
  use_lora: "The adapters to apply, each as NAME or NAME:0.5.",
};

export function makeField(name, field, defaultValue) {
  const control = makeControl(name, field, defaultValue);
  const label = element("label", {}, LABELS[name] ?? title(name), control);
  const node = element("div", { className: "field" }, label, makeHelp(name, field, control));
  node.classList.toggle("wide", field.kind === "text" || field.kind === "adapter");
  return node;
}

export function makeHelp(name, field, control) {
  let text = HELP[name] ?? field.help;
  if (name === "width" || name === "height") text = `A multiple of ${field.step}.`;
  control.setAttribute("aria-describedby", `help-${name}`);
  return element("small", { id: `help-${name}` }, text);
}

// Adapters come and go while the page is open.
export function showAdapters(input, names, count) {
  const field = input.closest(".field");
  field.hidden = !names.length && !input.value;
  input.placeholder = someOf(names, count);

  const shownNames = [...(input.list?.options ?? [])].map((option) => option.value);
  if (shownNames.join() === names.join()) return;
  input.list?.remove();
  field.append(element("datalist", { id: "adapters" }, ...names.map((name) => new Option(name))));
  input.setAttribute("list", "adapters");
}

// A control that is left empty shows the default, and sends nothing.
function makeControl(name, field, defaultValue) {
  const placeholder = defaultValue ?? "";
  if (field.kind === "text") return element("textarea", { name, rows: 2, placeholder });
  if (field.kind === "adapter") return element("input", { name });
  if (field.kind === "switch") return makeSwitch(name, defaultValue);
  if (field.choices) return makeChoice(name, field.choices, defaultValue);
  if (name === "seed") {
    // A number input would round a long seed.
    return element("input", { name, placeholder, inputMode: "numeric", pattern: "\\d*" });
  }
  const input = element("input", { name, placeholder });
  if (field.kind === "integer" || field.kind === "number") {
    input.type = "number";
    input.step = field.step ?? (field.kind === "integer" ? 1 : "any");
    input.min = field.min ?? "";
    input.max = field.max ?? "";
  }
  return input;
}

function makeSwitch(name, isOnByDefault) {
  if (isOnByDefault) {
    return element("select", { name }, new Option("on", ""), new Option("off", "false"));
  }
  return element("select", { name }, new Option("off", ""), new Option("on", "true"));
}

function makeChoice(name, choices, defaultValue) {
  const select = element("select", { name }, new Option(defaultValue ?? "default", ""));
  for (const choice of choices) {
    if (choice !== defaultValue) select.append(new Option(choice));
  }
  return select;
}
