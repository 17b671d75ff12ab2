"""Answers that outlive their client: the user's work, which nothing evicts. `deltafin.answers` stores them.

`background` has the engine write those that are unfinished, and `storing` takes down their tokens. `service` is what
the chat page and the Responses API's `routes` can do with them, and `eraser` deletes their saved states with them.
`batches` makes one of each row of a file that was uploaded to `files`.
"""
