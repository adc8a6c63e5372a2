import { Store } from "../components/store";

/** How much of an output the page keeps. The rest can be downloaded. */
export const TAIL_BYTES = 256 << 10;
// Drawing more often would leave a flood no time for the user.
const REDRAW_MS = 150;

export interface Piece {
  data: Uint8Array;
  stderr: boolean;
}

export interface TailView {
  pieces: readonly Piece[];
  /** Earlier bytes exist, or did. */
  cut: boolean;
}

/** The end of an output of any size, as raw bytes. Adding costs no decoding and no drawing. */
export class Tail {
  readonly view = new Store<TailView>({ pieces: [], cut: false });
  readonly #pieces: Piece[] = [];
  #size = 0;
  #cut: boolean;
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(cut: boolean) {
    this.#cut = cut;
  }

  add(data: Uint8Array, stderr: boolean): void {
    this.#pieces.push({ data, stderr });
    this.#size += data.length;
    for (let first = this.#pieces[0]; first && this.#size > TAIL_BYTES; first = this.#pieces[0]) {
      const dropped = Math.min(first.data.length, this.#size - TAIL_BYTES);
      if (dropped === first.data.length) this.#pieces.shift();
      else this.#pieces[0] = { ...first, data: first.data.subarray(dropped) };
      this.#size -= dropped;
      this.#cut = true;
    }
    this.#timer ??= setTimeout(() => {
      this.flush();
    }, REDRAW_MS);
  }

  flush(): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.view.set({ pieces: [...this.#pieces], cut: this.#cut });
  }
}
