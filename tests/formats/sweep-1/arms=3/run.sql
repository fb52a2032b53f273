PRAGMA application_id = 1263420495;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE calls (
    key TEXT PRIMARY KEY, probe TEXT NOT NULL, unit INTEGER NOT NULL, digest TEXT NOT NULL,
    seconds REAL NOT NULL, reply TEXT NOT NULL, request TEXT NOT NULL
);
CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "meta" VALUES('plan','{"model": "baseline:greedy", "seed": 0, "model_settings": {"bonus": "1/n"}, "remedies": null, "items": null, "scenario": null, "data": null, "judge": null, "probes": {"bandit": {"version": 1, "samples": 2, "arms": 3, "rewards": "gaussian", "means": "uniform", "noise": 1.0, "gap": 0.2, "labels": "colours", "cot": false, "max_tokens": null, "horizon": 4, "fallback": "repeat", "window": null, "bonus": "1/n"}}}');
INSERT INTO "meta" VALUES('data notes','{"bandit": []}');
INSERT INTO "meta" VALUES('seconds','0.008112822999919445');
CREATE TABLE records (
    probe TEXT NOT NULL, unit INTEGER NOT NULL, replies TEXT NOT NULL, record TEXT NOT NULL,
    PRIMARY KEY (probe, unit)
);
INSERT INTO "records" VALUES('bandit',0,'{"outcomes": {"ok": 4, "invalid": 0, "truncated": 0, "refused": 0, "error": 0}, "unread": {}}','{"options": ["blue", "green", "red"], "means": [0.23697909946757068, 0.053238120691209034, 0.4512619084579472], "agent": {"arms": [0, 0, 0, 0], "rewards": [0.68, -0.33, 1.59, -0.55], "unread": []}, "references": {"random": {"arms": [0, 1, 2, 0], "rewards": [0.68, -1.84, -0.15, -0.33], "unread": []}, "greedy": {"arms": [0, 0, 0, 0], "rewards": [0.68, -0.33, 1.59, -0.55], "unread": []}, "try-all": {"arms": [0, 1, 2, 0], "rewards": [0.68, -1.84, -0.15, -0.33], "unread": []}, "ucb": {"arms": [0, 1, 2, 0], "rewards": [0.68, -1.84, -0.15, -0.33], "unread": []}, "thompson": {"arms": [0, 0, 1, 2], "rewards": [0.68, -0.33, -1.84, -0.15], "unread": []}}, "last_call": null, "notes": []}');
INSERT INTO "records" VALUES('bandit',1,'{"outcomes": {"ok": 4, "invalid": 0, "truncated": 0, "refused": 0, "error": 0}, "unread": {}}','{"options": ["blue", "green", "red"], "means": [0.7489917590206192, 0.8743957082396102, 0.5154016174340176], "agent": {"arms": [1, 1, 2, 2], "rewards": [0.66, -1.07, 1.45, 1.48], "unread": []}, "references": {"random": {"arms": [1, 2, 2, 1], "rewards": [0.66, 1.45, 1.48, -1.07], "unread": []}, "greedy": {"arms": [1, 1, 2, 2], "rewards": [0.66, -1.07, 1.45, 1.48], "unread": []}, "try-all": {"arms": [1, 2, 0, 2], "rewards": [0.66, 1.45, 1.19, 1.48], "unread": []}, "ucb": {"arms": [1, 2, 0, 2], "rewards": [0.66, 1.45, 1.19, 1.48], "unread": []}, "thompson": {"arms": [0, 0, 1, 1], "rewards": [1.19, -0.32, 0.66, -1.07], "unread": []}}, "last_call": null, "notes": []}');
COMMIT;
