// The controls that give one decision its label, in the form that its kind of answer asks for.

import { h, note } from "./dom.js";

const CLASS_KEYS = "1234567890";

export const keyButton = (key, text, onclick) =>
  h("button", { type: "button", value: key, onclick }, h("kbd", key.toUpperCase()), text);

/** Enter saves; in a text area, Shift+Enter starts a new line. */
function saveOnEnter(field, save) {
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) save();
  };
  return h("button", { type: "button", onclick: save }, "Save");
}

function classForm({ answer, classes }, submit) {
  const field = h("input", { type: "text", autocomplete: "off", autocapitalize: "off" });
  field.setAttribute("list", "review-classes");
  const save = saveOnEnter(field, () => {
    const name = field.value.trim();
    if (name) submit({ label: classes.find((each) => each.name === name)?.json ?? JSON.stringify(name) }, name);
  });
  // With more classes than keys, buttons for the first few would draw labels toward them.
  const keyed = classes.length <= CLASS_KEYS.length ? classes : [];
  return [
    answer === null ? h("p", "What is the true class?") : [h("p", "The edge answered:"), h("pre", answer)],
    h(
      "div.choices",
      answer !== null && keyButton("y", "That is right", () => submit({ label: answer }, answer)),
      keyed.map(({ name, json }, n) => keyButton(CLASS_KEYS[n], name, () => submit({ label: json }, name))),
      keyButton("t", "Type a class", () => field.focus()),
    ),
    h("label", h("small", classes.length ? "Any class, also one that the model does not have" : "The true class"), field),
    h("datalist", { id: "review-classes" }, classes.map(({ name }) => h("option", { value: name }))),
    save,
  ];
}

/** The edge's answer as `text`, one-key `choices`, and a field for a label in JSON. */
function typedForm({ text, choices, start, what }, submit) {
  const field = h("textarea", { rows: 4, value: start, spellcheck: false, autocapitalize: "off" });
  const problem = h("p.bad", { role: "alert" });
  const save = saveOnEnter(field, () => {
    try {
      JSON.parse(field.value);
    } catch (error) {
      problem.textContent = `Not saved: this is not JSON (${error.message}).`;
      return;
    }
    submit({ label: field.value }, `your ${what}`);
  });
  return [
    text === null
      ? h("p", "The edge gave no answer. What is the right one?")
      : [h("p", "The edge answered:"), h("pre", text)],
    h("div.choices", choices, keyButton("t", `Type the right ${what}`, () => field.focus())),
    h("label", h("small", `The right ${what}, as JSON. Enter saves, Escape leaves.`), field),
    problem,
    save,
  ];
}

function callForm({ answer, tools }, submit) {
  const choices = [
    answer !== null && keyButton("y", "Right, arguments too", () => submit({ label: answer }, "the edge's answer")),
    keyButton("n", "No tool applies", () => submit({ label: "[]" }, "no tool")),
  ];
  const start = answer && answer !== "[]" ? answer : '[{"name": "", "arguments": {}}]';
  return [
    typedForm({ text: answer === "[]" ? "no tool" : answer, choices, start, what: "calls" }, submit),
    tools.length > 0 && note(`Tools: ${tools.join(", ")}`),
  ];
}

function jsonForm({ answer, text }, submit) {
  // The reviewer sees the edge's answer, also where the cloud's was served.
  const judge = (correct, name) => () => submit({ correct, about: '"edge"' }, name);
  const choices = answer !== null && [
    keyButton("y", "Right", judge("true", "right")),
    keyButton("n", "Wrong", judge("false", "wrong")),
  ];
  return typedForm({ text, choices, start: answer ?? "", what: "answer" }, submit);
}

const FORMS = { class: classForm, calls: callForm, json: jsonForm };

export const reviewForm = (item, submit) => h("div", FORMS[item.form](item, submit));
