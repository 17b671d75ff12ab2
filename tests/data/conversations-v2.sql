-- The chat page's conversations, as version 2 stored them.
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE conversations (
    id TEXT PRIMARY KEY,
    title TEXT NOT NULL,
    last TEXT NOT NULL,
    unread INTEGER NOT NULL,
    updated_at REAL NOT NULL
);
INSERT INTO "conversations" VALUES('0000000000000001','"\u571f\u661f"','0000000000000003',1,1.79821661518744516376e+09);
CREATE TABLE speeds (model TEXT PRIMARY KEY, prompt_token_s REAL, token_s REAL);
CREATE TABLE turns (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    parent TEXT,
    answer TEXT NOT NULL,
    settings TEXT NOT NULL,
    text TEXT NOT NULL
);
INSERT INTO "turns" VALUES(1,'0000000000000001','0000000000000001',NULL,'resp_1','{"system": "", "effort": "low", "temperature": null}','"\u571f\u661f"');
INSERT INTO "turns" VALUES(2,'0000000000000002','0000000000000001','0000000000000001','resp_2','{"system": "", "effort": "low", "temperature": null}','"Why?"');
INSERT INTO "turns" VALUES(3,'0000000000000003','0000000000000001','0000000000000001','resp_3','{"system": "Be brief.", "effort": "max", "temperature": 0.5}','"Why not?"');
CREATE INDEX turns_by_conversation ON turns (conversation, number, id, parent, answer);
CREATE TABLE pictures (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    added_at REAL NOT NULL,
    preview BLOB NOT NULL,
    file BLOB NOT NULL
);
INSERT INTO "pictures" VALUES('000000000000000a','"\u8d64.png"',1798216615.0,X'70726576696577',X'66696C65');
CREATE TABLE attachments (
    turn TEXT NOT NULL REFERENCES turns (id) ON DELETE CASCADE,
    place INTEGER NOT NULL,
    picture TEXT NOT NULL REFERENCES pictures,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    shrunk TEXT,
    PRIMARY KEY (turn, place)
) WITHOUT ROWID;
INSERT INTO "attachments" VALUES('0000000000000003',0,'000000000000000a',32,24,24,'{"width": 16, "height": 12, "limit": "the model''s limits"}');
CREATE INDEX attachments_by_picture ON attachments (picture);
COMMIT;
