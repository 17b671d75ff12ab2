"""Kept answers on disk, for the server and for `deltafin answers`.

`store` keeps them in a `database`, with the `items` that their requests share stored once. The API's `batches` are made
of such answers, and their input and output are files in the same database.
"""
