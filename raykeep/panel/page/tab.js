// Adds the tab to Ray's dashboard. It changes none of Ray's elements, and if it does not find
// the ones that it expects, it does nothing.
(() => {
  "use strict";
  // Ray draws no bar for a route that it does not know, so the tab is a variant of one of its own.
  const ROUTE = "#/logs?raykeep";
  const UNDER = 'nav p > a[href$="#/logs"]';
  const style = document.createElement("style");
  let tab = null;
  let frame = null;

  function lendFonts() {
    for (const sheet of document.styleSheets) {
      for (const { type, style: face } of sheet.href ? sheet.cssRules : []) {
        if (type !== CSSRule.FONT_FACE_RULE || face.fontStyle !== "normal") continue;
        const source = face.src.replace(/url\("?([^")]+)"?\)/g, (_, path) => `url("${new URL(path, sheet.href)}")`);
        frame.contentDocument.fonts.add(new frame.contentWindow.FontFace(face.fontFamily, source, { weight: face.fontWeight }));
      }
    }
  }

  function update() {
    const model = document.querySelector('nav p > a[href$="#/actors"]');
    const isShown = Boolean(model) && location.hash === ROUTE;
    if (model) {
      const tabs = [...model.parentNode.parentNode.querySelectorAll(":scope > p")].filter((each) => each !== tab);
      if (!tab) {
        tab = model.parentNode.cloneNode(true);
        Object.assign(tab.firstChild, { id: "raykeep-tab", href: ROUTE, textContent: "raykeep" });
      }
      if (tabs.at(-1).nextSibling !== tab) tabs.at(-1).after(tab);
      // Of Ray's tabs one is drawn as chosen, so at least two of these three are not.
      const [first, second, third] = tabs.map((each) => each.firstChild.className);
      const chosen = document.querySelector(UNDER)?.className;
      tab.firstChild.className = isShown ? chosen : first === second ? first : third;
      tab.firstChild.ariaCurrent = isShown ? "page" : null;
    }
    const ink = model && getComputedStyle(model).color;
    const rules = (model ? "@media (max-width: 1500px) { nav p > a[href*='#/'] { margin-right: 24px !important } }" : "") +
      (isShown ? `main { display: none } ${UNDER} { color: ${ink} !important }` : "");
    if (style.textContent !== rules) style.textContent = rules;
    if (!isShown) {
      frame?.remove();
      frame = null;
      return;
    }
    if (!frame) {
      frame = Object.assign(document.createElement("iframe"), { src: "raykeep/", title: "raykeep" });
      frame.addEventListener("load", quietly(lendFonts));
      frame.addEventListener("load", quietly(update));
      document.body.append(frame);
    }
    const top = model.closest("nav").offsetHeight;
    frame.style.cssText = `position: fixed; left: 0; top: ${top}px; width: 100%; height: calc(100% - ${top}px); border: 0`;
    const page = frame.contentDocument?.documentElement;
    const theme = Number(ink.match(/\d+/)[0]) > 128 ? "dark" : "light";
    if (page && page.dataset.theme !== theme) page.dataset.theme = theme;
  }

  const quietly = (action) => () => {
    try {
      action();
    } catch (error) {
      console.debug("raykeep's tab:", error);
    }
  };

  quietly(() => {
    document.head.append(style);
    const watch = { childList: true, subtree: true, attributeFilter: ["class"] };
    let due = null;
    const soon = () => {
      due ??= setTimeout(() => {
        quietly(update)();
        changes.takeRecords(); // its own
        due = null;
      });
    };
    const changes = new MutationObserver(soon);
    changes.observe(document.getElementById("root"), watch);
    for (const event of ["hashchange", "popstate", "click"]) addEventListener(event, soon);
  })();
})();
