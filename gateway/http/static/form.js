// The form, made from the options that the server says its model takes.
import { makeField, showAdapters } from "./controls.js";
import { $ } from "./dom.js";
import { offerPainting } from "./mask.js";
import { FILE_TYPES, Picker } from "./picker.js";
import { load, save } from "./storage.js";

const BASICS = ["width", "height", "frames", "steps", "guidance", "seed", "count"];
// What suits one model may not suit another, so only these are kept when the model changes.
const KEPT_FOR_ANY_MODEL = ["prompt", "seed"];
const PREVIEWS = 3;

const form = $("request");
let info = null; // what the server said when the form was built
let pickers = new Map(); // by option

const signatureOf = ({ model, family, defaults }) => JSON.stringify([model, family, defaults]);

// The form is rebuilt only when its model changes, because that empties it.
export function followModel(latest) {
  if (!info || signatureOf(info) !== signatureOf(latest)) {
    info = latest;
    buildForm();
    restoreDraft();
  }
  showAdapters(form.elements.use_lora, latest.loras, latest.lora_count);
}

// Returns the request's entries, as submit.js takes them. What is left empty takes its default.
export function readForm() {
  const entries = [];
  for (const [name, value] of Object.entries(readTexts())) {
    const kind = info.fields[name].kind;
    if (kind === "adapter") {
      for (const adapter of value.match(/[^\s,]+/g) ?? []) {
        entries.push({ name, kind, value: adapter });
      }
    } else if (value || name === "prompt") {
      entries.push({ name, kind, value });
    }
  }
  for (const [name, picker] of pickers) {
    for (const file of picker.files) entries.push({ name, kind: picker.field.kind, value: file });
  }
  return entries;
}

export function setSeed(seed) {
  form.elements.seed.value = seed;
  saveDraft();
}

function buildForm() {
  for (const picker of pickers.values()) picker.setFiles([]);
  pickers = new Map();
  for (const place of ["pictures", "basics", "more"]) $(place).replaceChildren();
  const defaults = { ...info.defaults, seed: "random", count: 1 };
  delete defaults.long_prompt; // it does not hold once a length is given, so both choices are offered

  for (const [name, field] of Object.entries(info.fields)) {
    if (name === "prompt" || name === "model") continue;
    if (field.choices?.length === 0 && field.kind !== "adapter") continue;
    if (field.kind in FILE_TYPES) {
      const picker = new Picker(name, field);
      picker.onChange(showSizeHints);
      pickers.set(name, picker);
      $("pictures").append(picker.node);
    } else {
      const place = BASICS.includes(name) ? "basics" : "more";
      $(place).append(makeField(name, field, field.default ?? defaults[name]));
    }
  }
  if (pickers.has("image") && pickers.has("mask")) {
    offerPainting(pickers.get("image"), pickers.get("mask"));
  }
  if (form.elements.previews) form.elements.previews.value = PREVIEWS;
}

// A result takes its shape from a file, unless a side is given.
function showSizeHints() {
  const sides = [form.elements.width, form.elements.height].filter(Boolean);
  const hasShape = [...pickers.values()].some(({ field, files }) => field.gives_size && files.length);
  for (const side of sides) {
    if (hasShape && sides.every(({ value }) => !value)) {
      side.placeholder = "from file";
    } else {
      side.placeholder = info.defaults[side.name] ?? "";
    }
  }
}

// Returns the value of each option that is not a file.
function readTexts() {
  const texts = {};
  for (const control of form.querySelectorAll("[name]:not([type=file])")) {
    texts[control.name] = control.value;
  }
  return texts;
}

function saveDraft() {
  save("draft", { signature: signatureOf(info), texts: readTexts() });
}

function restoreDraft() {
  const draft = load("draft");
  if (!draft) return;
  for (const [name, value] of Object.entries(draft.texts)) {
    const applies = draft.signature === signatureOf(info) || KEPT_FOR_ANY_MODEL.includes(name);
    if (applies && form.elements[name]) form.elements[name].value = value;
  }
}

form.addEventListener("input", () => {
  saveDraft();
  showSizeHints();
});
