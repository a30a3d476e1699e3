// The cohort table. Only one page of rows is in the document, so that large cohorts stay responsive.
(() => {
  const PAGE_SIZE = 100;
  const MODALITY_LABELS = { mri: "MRI", ultrasound: "Ultrasound" };
  const OPTIONAL_COLUMNS = ["review", "ftv", "densityRight", "densityLeft"];
  const STORAGE_KEY = `lobule:${location.pathname}`;
  const getElement = (id) => document.getElementById(id);
  const isMissing = (value) => value === null || value === "";
  const cases = JSON.parse(getElement("cases").textContent).map((item, rank) => ({ ...item, rank }));
  const emptyColumns = OPTIONAL_COLUMNS.filter((key) => cases.every((item) => isMissing(item[key])));
  const headers = document.querySelectorAll("th[data-key]");
  const collator = new Intl.Collator("en", { numeric: true });
  // The sort order persists. The search text may be a patient's name, so it lasts only as long as the tab.
  const sort = { key: "rank", direction: 1, ...accessStorage(() => JSON.parse(localStorage.getItem(STORAGE_KEY))) };
  const view = { query: "", offset: 0, ...accessStorage(() => JSON.parse(sessionStorage.getItem(STORAGE_KEY))) };

  // Storage throws if the browser blocks site data. The table then works without persistence.
  function accessStorage(operation) {
    try {
      return operation();
    } catch {
      return null;
    }
  }

  function createElement(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children); // Strings become text nodes, never markup.
    return element;
  }

  function formatNumber(value, digits, unit = "") {
    return value === null ? "" : `${value.toFixed(digits)}${unit}`;
  }

  function createRow(item) {
    const createLink = (child) => (item.url ? createElement("a", { href: `${item.url}report.html` }, child) : child);
    const thumbnail = item.url
      ? createElement("img", { loading: "lazy", alt: "Open the report", src: `${item.url}thumbnail.jpg` })
      : "";
    const contents = {
      thumbnail: createLink(thumbnail),
      name: createLink(item.name),
      state: createElement("span", { className: item.state }, item.state),
      review: item.review,
      modality: MODALITY_LABELS[item.modality] ?? item.modality,
      lesions: formatNumber(item.lesions, 0),
      largest: formatNumber(item.largest, 1, ` ${item.unit}`),
      ftv: formatNumber(item.ftv, 2, " ml"),
      densityRight: formatNumber(item.densityRight, 1, "%"),
      densityLeft: formatNumber(item.densityLeft, 1, "%"),
      notes: `${item.supplied} ${item.notes}`.trim(),
    };
    const cells = Object.entries(contents).map(([className, content]) =>
      createElement("td", { className, hidden: emptyColumns.includes(className) }, content),
    );
    return createElement("tr", {}, ...cells);
  }

  function compareCases(a, b) {
    const { key, direction } = sort;
    if (isMissing(a[key]) || isMissing(b[key])) return isMissing(a[key]) - isMissing(b[key]) || a.rank - b.rank;
    // Millimeters and pixels are not comparable.
    if (key === "largest" && a.unit !== b.unit) return collator.compare(a.unit, b.unit);
    const order = typeof a[key] === "number" ? a[key] - b[key] : collator.compare(a[key], b[key]);
    return direction * order || a.rank - b.rank;
  }

  function filterCases() {
    const query = view.query.trim().toLowerCase();
    return cases.filter(({ name, state, review, modality, notes, supplied }) =>
      [name, state, review, modality, notes, supplied].join("\n").toLowerCase().includes(query),
    );
  }

  function showPage(requestedOffset) {
    const matches = filterCases();
    const offset = requestedOffset < matches.length ? requestedOffset : 0;
    const page = matches.slice(offset, offset + PAGE_SIZE);
    view.offset = offset;
    getElement("cohort").tBodies[0].replaceChildren(...page.map(createRow));
    getElement("range").value = page.length ? `${offset + 1}–${offset + page.length} of ${matches.length}` : "No cases";
    getElement("previous").disabled = offset === 0;
    getElement("next").disabled = offset + PAGE_SIZE >= matches.length;
    const ariaSort = sort.direction > 0 ? "ascending" : "descending";
    for (const header of headers) header.ariaSort = header.dataset.key === sort.key ? ariaSort : null;
    accessStorage(() => {
      localStorage.setItem(STORAGE_KEY, JSON.stringify(sort));
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(view));
    });
  }

  function movePage(step) {
    showPage(view.offset + step * PAGE_SIZE);
    scrollTo(0, 0);
  }

  // A report's "Next case" link is index.html#after=DIRECTORY. After the last case, the table is shown.
  function findNextCase() {
    if (!location.hash.startsWith("#after=")) return undefined;
    const name = decodeURIComponent(location.hash.slice("#after=".length));
    const index = cases.findIndex((item) => item.name === name);
    const matches = new Set(filterCases());
    return index < 0 ? undefined : cases.slice(index + 1).find((item) => item.url && matches.has(item));
  }

  cases.sort(compareCases);
  const nextCase = findNextCase();
  if (nextCase) {
    location.replace(`${nextCase.url}report.html`);
    return;
  }
  for (const header of headers) {
    header.hidden = emptyColumns.includes(header.dataset.key);
    header.addEventListener("click", () => {
      sort.direction = sort.key === header.dataset.key ? -sort.direction : 1;
      sort.key = header.dataset.key;
      cases.sort(compareCases);
      showPage(0);
    });
  }
  getElement("search").value = view.query;
  getElement("search").addEventListener("input", ({ target }) => {
    view.query = target.value;
    showPage(0);
  });
  getElement("previous").addEventListener("click", () => movePage(-1));
  getElement("next").addEventListener("click", () => movePage(1));
  showPage(view.offset);
})();
