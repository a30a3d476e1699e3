// The list of cases. Its order is fixed when the page loads, so that an edit does not move a case.
const REVIEW_MARKS = { accepted: "✓", excluded: "✕" };

export class CaseList {
  constructor(cases, { select, search, progress }) {
    Object.assign(this, { cases, select, search, progress, currentName: null });
    this.casesByName = new Map(cases.map((item) => [item.name, item]));
    for (const item of cases) {
      item.option = new Option("", item.name);
      item.option.title = `${item.name} ${item.notes}`;
      this.updateOption(item);
    }
    search.addEventListener("input", () => this.applySearch());
    this.applySearch();
    this.updateProgress();
  }

  applySearch() {
    const query = this.search.value.trim().toLowerCase();
    this.matches = new Set(
      this.cases.filter(({ name, state, review, notes }) =>
        [name, state, review, notes].join("\n").toLowerCase().includes(query),
      ),
    );
    const fragment = new DocumentFragment();
    for (const item of this.matches) fragment.append(item.option);
    this.select.replaceChildren(fragment);
    this.select.value = this.currentName;
  }

  setCurrent(name) {
    this.select.value = this.currentName = name;
  }

  setReview(name, review) {
    this.updateOption(Object.assign(this.casesByName.get(name), { review }));
    this.updateProgress();
  }

  // Returns the name of the nearest matching case after (`step` = 1) or before (-1) the current one.
  findAdjacent(step) {
    const index = this.cases.indexOf(this.casesByName.get(this.currentName));
    const candidates = step > 0 ? this.cases.slice(index + 1) : this.cases.slice(0, index).reverse();
    return candidates.find((item) => this.matches.has(item))?.name;
  }

  // Returns the name of the next matching case without a review status, continuing from the start of the list.
  findUnreviewed() {
    const index = this.cases.indexOf(this.casesByName.get(this.currentName));
    const candidates = [...this.cases.slice(index + 1), ...this.cases.slice(0, Math.max(index, 0))];
    return candidates.find((item) => !item.review && this.matches.has(item))?.name;
  }

  updateOption({ option, name, state, review }) {
    option.text = `${REVIEW_MARKS[review] ?? "○"} ${state === "ok" ? "" : `${state}: `}${name}`;
    option.className = review;
  }

  updateProgress() {
    this.progress.textContent = `${this.cases.filter((item) => item.review).length} of ${this.cases.length} reviewed`;
  }
}
