// The pictures and documents of the message in the box: it keeps the draft, the tray and the server in step.

import { newId } from "./api.js";
import { announce } from "./dom.js";
import { Draft, draftKeys } from "./draft.js";
import { Tray } from "./tray.js";
import { Uploads } from "./uploads.js";
import { tooLarge } from "./words.js";

export class Attachments {
  #composer;
  #hooks;
  #uploads;
  #tray;
  #mostBytes = Infinity;
  #refusals = []; // since files were last added

  // The hooks are the composer's.
  constructor(composer, hooks) {
    [this.#composer, this.#hooks] = [composer, hooks];
    this.#uploads = new Uploads(hooks.onChange);
    this.#tray = new Tray(
      (files) => this.add(files),
      (removed) => composer.change({ files: composer.draft.files.filter(({ id }) => id !== removed) }),
    );
  }

  update(model) {
    this.#mostBytes = model?.most_file_bytes ?? Infinity;
    this.#tray.update(this.#composer.draft.files, this.#uploads);
  }

  add(files) {
    this.#refusals = [];
    this.#hooks.onProblem(null);
    for (const file of files) {
      const name = file.name || "The file";
      if (file.size > this.#mostBytes) this.#refuse(tooLarge(name, this.#mostBytes));
      else this.#take({ id: newId(), name }, file);
    }
    this.#composer.focus();
  }

  areOnTheirWay(ids) {
    return ids.some((id) => this.#uploads.has(id));
  }

  // Fails if the server is away.
  async arrival(ids) {
    if (this.areOnTheirWay(ids)) await this.#uploads.flush();
  }

  discard(ids) {
    for (const id of ids) this.#uploads.discard(id);
  }

  #take(entry, file) {
    this.#uploads.add(entry, file, (sentence) => {
      for (const key of draftKeys()) new Draft(key).drop(entry.id); // the user may have left, or the draft moved
      this.#composer.open();
      this.#refuse(sentence);
    });
    this.#composer.change({ files: [...this.#composer.draft.files, entry] });
    announce(`Added ${entry.name}`);
  }

  #refuse(sentence) {
    if (!this.#refusals.includes(sentence)) this.#refusals.push(sentence);
    this.#hooks.onProblem(this.#refusals.join(" "));
  }
}
