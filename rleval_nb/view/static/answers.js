// The cards that answer the three questions. view/answers.py has their words.
import { h, setText } from "./dom.js";

const FACTS = 2; // as many as a card has room for

function setTitled(element, text) {
  setText(element, text);
  element.title = text;
}

function factView() {
  const [label, value, detail] = [h("span"), h("b"), h("small")];
  const element = h("div", { class: "rl-fact" }, label, value, detail);
  function update([name, figure, details] = ["", "", []]) {
    element.hidden = !name;
    setTitled(label, name);
    setText(value, figure);
    setTitled(detail, details.join("; "));
  }
  return { element, update };
}

function cardView(link) {
  const [question, value, text] = [h("h3"), h("strong"), h("p")];
  const facts = Array.from({ length: FACTS }, factView);
  const element = h("section", { class: "rl-answer" }, question, link, value, text, facts.map((fact) => fact.element));
  function update([asked, answer, explanation, tone, more]) {
    element.dataset.tone = tone;
    setText(question, asked);
    setTitled(value, answer);
    setTitled(text, explanation);
    facts.forEach((fact, index) => fact.update(more[index]));
  }
  return { element, update };
}

// `links` has a label and an action for each card, which lead to its evidence.
export function answersView(links) {
  const cards = links.map(([label, onclick]) => cardView(h("button", { class: "rl-link", onclick }, label)));
  return {
    element: h("div", { class: "rl-answers" }, cards.map((card) => card.element)),
    update: (answers) => cards.forEach((card, index) => card.update(answers[index])),
  };
}
