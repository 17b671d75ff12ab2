// The pictures of the message in the box: it keeps the draft, the thumbnails and the server in step.

import { newId } from "./api.js";
import { announce } from "./dom.js";
import { Draft } from "./draft.js";
import { Tray } from "./tray.js";
import { Uploads } from "./uploads.js";
import { tooLarge } from "./words.js";

export class Attachments {
  #composer;
  #hooks;
  #uploads;
  #tray;
  #mostBytes = Infinity;
  #refusals = []; // since pictures were last added

  // The hooks are the composer's.
  constructor(composer, hooks) {
    [this.#composer, this.#hooks] = [composer, hooks];
    this.#uploads = new Uploads(hooks.onChange);
    this.#tray = new Tray(
      (files) => this.add(files),
      (removed) => composer.change({ pictures: composer.draft.pictures.filter(({ id }) => id !== removed) }),
    );
  }

  update(model) {
    this.#mostBytes = model?.most_picture_bytes ?? Infinity;
    this.#tray.update(this.#composer.draft.pictures, this.#uploads);
  }

  add(files) {
    this.#refusals = [];
    this.#hooks.onProblem(null);
    for (const file of files) {
      const picture = { id: newId(), name: file.name || "The picture" };
      if (file.size > this.#mostBytes) this.#refuse(tooLarge(picture.name, this.#mostBytes));
      else this.#take(picture, file);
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

  discard(pictures) {
    for (const { id } of pictures) this.#uploads.discard(id);
  }

  #take(picture, file) {
    const { conversationId, pictures } = this.#composer.draft;
    this.#uploads.add(picture, file, (sentence) => {
      const openId = this.#composer.draft.conversationId; // the user may have left, or the draft may have moved here
      for (const id of [conversationId, openId]) new Draft(id).drop(picture.id);
      this.#composer.open(openId);
      this.#refuse(sentence);
    });
    this.#composer.change({ pictures: [...pictures, picture] });
    announce(`Added ${picture.name}`);
  }

  #refuse(sentence) {
    if (!this.#refusals.includes(sentence)) this.#refusals.push(sentence);
    this.#hooks.onProblem(this.#refusals.join(" "));
  }
}
