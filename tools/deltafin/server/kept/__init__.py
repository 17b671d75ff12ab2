"""Answers that outlive their client: the user's work, which nothing evicts.

`store` keeps them in a `database`. `keeper` has the engine write those that are unfinished, once it holds their
`claims`, and `routes` serves them as the Responses API.
"""
