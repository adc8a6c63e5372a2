/**
 * Stands in for the `<style>` elements of xterm.js, which the Content-Security-Policy would block.
 * Its text becomes a constructed style sheet. `build.js` makes xterm.js create this element.
 */
class AdoptedStyle extends HTMLElement {
  readonly #sheet = new CSSStyleSheet();

  override get textContent(): string {
    return "";
  }

  override set textContent(css: string | null) {
    this.#sheet.replaceSync(css ?? "");
  }

  connectedCallback() {
    document.adoptedStyleSheets = [...document.adoptedStyleSheets, this.#sheet];
  }

  disconnectedCallback() {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((s) => s !== this.#sheet);
  }
}

customElements.define("adopted-style", AdoptedStyle);
