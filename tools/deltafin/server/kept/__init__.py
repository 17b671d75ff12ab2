"""Answers that outlive their client: the user's work, which nothing evicts. `deltafin.answers` stores them.

`service` is what the chat page and the API's `routes` can do with them, and with files and batches. `background` has
the engine write those that are unfinished, `storing` takes down their tokens, and `eraser` deletes their saved states.
"""
