"""The tables, as docs/formats.md describes them. Users' text is stored as JSON, which can hold a lone surrogate.

Entry n of `MIGRATIONS` takes a database from version n to n + 1. A released entry never changes.
"""

MIGRATIONS = [
    [
        """CREATE TABLE items (
            number INTEGER PRIMARY KEY,
            digest BLOB NOT NULL UNIQUE,
            parent INTEGER REFERENCES items,
            item TEXT NOT NULL
        )""",
        "CREATE INDEX items_by_parent ON items (parent)",
        """CREATE TABLE answers (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            status TEXT NOT NULL,
            model TEXT NOT NULL,
            fingerprint TEXT NOT NULL,
            fields INTEGER NOT NULL REFERENCES items,
            input INTEGER REFERENCES items,
            seed INTEGER NOT NULL,
            created_at INTEGER NOT NULL,
            ended_at INTEGER,
            prompt_tokens INTEGER NOT NULL,
            cached_tokens INTEGER NOT NULL DEFAULT 0,
            reasoning_tokens INTEGER NOT NULL DEFAULT 0,
            tokens INTEGER NOT NULL DEFAULT 0,
            error TEXT,
            text TEXT
        )""",
        "CREATE INDEX answers_by_status ON answers (status)",
        "CREATE INDEX answers_by_fields ON answers (fields)",
        "CREATE INDEX answers_by_input ON answers (input)",
        """CREATE TABLE pieces (
            answer INTEGER NOT NULL REFERENCES answers ON DELETE CASCADE,
            position INTEGER NOT NULL,
            piece TEXT NOT NULL,
            PRIMARY KEY (answer, position)
        ) WITHOUT ROWID""",
    ],
    [
        "ALTER TABLE answers ADD COLUMN image_tokens INTEGER",
        "ALTER TABLE answers ADD COLUMN image_upright INTEGER",
        """CREATE INDEX items_with_tools ON items (number) WHERE instr(item, '"additional_tools"')""",
    ],
]
