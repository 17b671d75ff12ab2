"""The chat page: conversations whose answers are kept responses, and the files that show them in a browser.

`conversations` stores the turns and their files, `search` finds them, and `chat` asks for their answers. `routes` is
what the scripts in `static/` call, and `markdown` and `formulas` render an answer. The page holds no connection open.
It asks what has changed, since a browser allows only six connections to a host, however many tabs there are.
"""

PREFIX = "/page/"
STATIC_PREFIX = "/page/static/"
