"use strict";

// Strings go in as text nodes, never as markup.
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// One tab stop for the group, within which the arrow keys move. `show` gets the item at the pointer or focus.
function walk(group, items, show) {
  let stop = group.querySelector("[tabindex]");
  group.addEventListener("mousemove", ({ target }) => items.includes(target) && show(target));
  group.addEventListener("focusin", ({ target }) => items.includes(target) && show(target));
  const move = (item) => {
    if (!item || item === stop) return;
    item.tabIndex = 0;
    item.focus();
    stop.removeAttribute("tabindex");
    stop = item;
  };
  group.addEventListener("click", ({ target }) => items.includes(target) && move(target));
  group.addEventListener("keydown", (event) => {
    const at = items.indexOf(stop);
    const target = {
      ArrowLeft: () => items[at - 1],
      ArrowRight: () => items[at + 1],
      ArrowUp: () => onNextLine(stop, items.slice(0, at).reverse()),
      ArrowDown: () => onNextLine(stop, items.slice(at + 1)),
      Home: () => items[0],
      End: () => items.at(-1),
    }[event.key];
    if (!target || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    move(target());
  });
}

// Of the first line that `others` reach, the item that is nearest across.
function onNextLine(item, others) {
  const box = (one) => one.getBoundingClientRect();
  const areApart = (a, b) => Math.abs(box(a).top - box(b).top) > 10;
  const across = (one) => Math.abs(box(one).left - box(item).left);
  let best;
  for (const other of others) {
    if (best && areApart(other, best)) break;
    if (areApart(other, item) && (!best || across(other) < across(best))) best = other;
  }
  return best;
}

function probabilityCell(logprob, side, isCeiling) {
  const share = logprob === null ? 0 : Math.exp(logprob);
  const percent = `${isCeiling ? "≤ " : ""}${(100 * share).toPrecision(share < 0.001 ? 2 : 3)}%`;
  const cell = element("td", logprob === null ? "0" : share < 1e-5 ? "< 0.001%" : percent);
  cell.className = `share ${side}`;
  cell.title = `logprob ${logprob ?? "-inf"}`;
  cell.style.setProperty("--share", `${90 * share}%`);
  return cell;
}

function cardOf({ name, texts }, [position, id, error, ...tokens]) {
  const named = (token) => {
    const isWhole = token in texts && !texts[token].includes("\ufffd"); // not a part of a character
    const made = element("bdi", isWhole ? `"${texts[token]}"` : `id ${token}`);
    made.title = `id ${token}`;
    return made;
  };
  const rows = tokens.map(([token, expected, actual, gap]) =>
    element(
      "tr",
      element("td", named(token)),
      probabilityCell(expected, "expected", gap === "expected"),
      probabilityCell(actual, "actual", gap === "actual"),
      element("td", gap === "expected" || gap === "actual" ? "" : gap),
    ),
  );
  const titles = ["next token", "expected", "actual", "log gap"].map((title) => element("th", title));
  return [
    element("p", element("b", `Position ${position}`), " ", named(id)),
    element("p", `${name} ${error}`),
    rows.length ? element("table", element("tr", ...titles), ...rows) : element("p", "The logits are not finite."),
  ];
}

for (const chart of document.querySelectorAll("section.chart")) {
  walk(chart, [...chart.querySelectorAll("rect")], (mark) => {
    chart.querySelector(".readout").textContent = mark.getAttribute("aria-label");
  });
}

for (const section of document.querySelectorAll(".passages")) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const words = new Map([...section.querySelectorAll(".text span")].map((span, at) => [span, data.words[at]]));
  let current;
  const show = (span) => {
    if (span === current) return;
    current?.classList.remove("current");
    (current = span).classList.add("current");
    section.querySelector(".card div").replaceChildren(...cardOf(data, words.get(span)));
  };
  // A text that starts folded away has no height to scroll by until it is shown.
  const centring = new ResizeObserver((entries) => {
    for (const { target } of entries.filter((entry) => entry.target.clientHeight)) {
      const worst = target.querySelector("[tabindex]").offsetTop;
      if (worst > target.clientHeight - 40) target.scrollTop = worst - target.clientHeight / 2;
      centring.unobserve(target);
    }
  });
  for (const text of section.querySelectorAll(".text")) {
    walk(text, [...text.querySelectorAll("span")], show);
    centring.observe(text);
  }
  show(section.querySelector(".text [tabindex]"));
}
