PRAGMA application_id = 1801733988;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE counters (name TEXT, labels TEXT, value REAL NOT NULL, PRIMARY KEY (name, labels)) WITHOUT ROWID;
INSERT INTO "counters" VALUES('acts','["guarded", "explore", "left alone"]',6.0);
INSERT INTO "counters" VALUES('acts','["guarded", "explore", "overrode"]',4.0);
INSERT INTO "counters" VALUES('acts','["guarded", "tool-gate", "withheld"]',1.0);
INSERT INTO "counters" VALUES('acts','["guarded", "try-all", "forced"]',3.0);
INSERT INTO "counters" VALUES('acts','["guarded", "try-all", "left alone"]',10.0);
INSERT INTO "counters" VALUES('calls','["guarded", "added"]',1.0);
INSERT INTO "counters" VALUES('calls','["guarded", "reply"]',14.0);
INSERT INTO "counters" VALUES('calls','["holdout", "reply"]',1.0);
INSERT INTO "counters" VALUES('choices','["guarded", "billing"]',7.0);
INSERT INTO "counters" VALUES('choices','["guarded", "infra"]',5.0);
INSERT INTO "counters" VALUES('choices','["guarded", "legal"]',1.0);
INSERT INTO "counters" VALUES('choices','["holdout", "billing"]',1.0);
INSERT INTO "counters" VALUES('corrections','[]',1.0);
INSERT INTO "counters" VALUES('decisions','["guarded", "choice", "ok"]',13.0);
INSERT INTO "counters" VALUES('decisions','["guarded", "tools", "ok"]',1.0);
INSERT INTO "counters" VALUES('decisions','["holdout", "choice", "ok"]',1.0);
INSERT INTO "counters" VALUES('overrides','["guarded", "explore"]',4.0);
INSERT INTO "counters" VALUES('overrides','["guarded", "tool-gate"]',1.0);
INSERT INTO "counters" VALUES('overrides','["guarded", "try-all"]',2.0);
INSERT INTO "counters" VALUES('reward_sum','["guarded"]',5.0);
INSERT INTO "counters" VALUES('rewards','["guarded"]',12.0);
INSERT INTO "counters" VALUES('rewards','["holdout"]',1.0);
INSERT INTO "counters" VALUES('seconds','["guarded"]',4.52640390067244879901e-02);
INSERT INTO "counters" VALUES('seconds','["holdout"]',1.77289599741925485432e-03);
INSERT INTO "counters" VALUES('seconds_bucket','["guarded", "0"]',13.0);
INSERT INTO "counters" VALUES('seconds_bucket','["guarded", "1"]',1.0);
INSERT INTO "counters" VALUES('seconds_bucket','["holdout", "0"]',1.0);
INSERT INTO "counters" VALUES('tokens','["guarded", "added", "input"]',100.0);
INSERT INTO "counters" VALUES('tokens','["guarded", "added", "output"]',5.0);
INSERT INTO "counters" VALUES('tokens','["guarded", "reply", "input"]',1400.0);
INSERT INTO "counters" VALUES('tokens','["guarded", "reply", "output"]',70.0);
INSERT INTO "counters" VALUES('tokens','["holdout", "reply", "input"]',100.0);
INSERT INTO "counters" VALUES('tokens','["holdout", "reply", "output"]',5.0);
CREATE TABLE decisions (
    n INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, time REAL NOT NULL,
    protocol TEXT, model TEXT, traffic TEXT, kind TEXT, episode TEXT, stack TEXT, holdout REAL,
    reward REAL, needs_tool INTEGER,
    choice TEXT, context TEXT, options TEXT, after_call INTEGER,
    status INTEGER, outcome TEXT, proposed TEXT, sent TEXT, would TEXT, tools_called TEXT,
    chooser TEXT, changed INTEGER, propensity REAL, task_class TEXT, confidence REAL,
    acts TEXT, failure TEXT, skipped TEXT,
    calls INTEGER, input_tokens INTEGER, output_tokens INTEGER,
    added_calls INTEGER, added_input_tokens INTEGER, added_output_tokens INTEGER, seconds REAL,
    asked TEXT, reply TEXT, said TEXT, toolset TEXT
);
INSERT INTO "decisions" VALUES(1,'dec_1a2af26c5a31a22e26355e36f7c',1.79823488349193573001e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,1.0,NULL,'route.team',NULL,'["billing", "infra", "legal"]',0,200,'ok','billing','infra',NULL,'["route"]','try-all',1,3.33333333333333314829e-01,NULL,NULL,'[{"remedy": "try-all", "did": "forced"}]',NULL,NULL,1,100,5,0,0,0,4.78890399972442537546e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(2,'dec_1a2af26c5adebe4a980e7b701bf',1.79823488350182628635e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,0.0,NULL,'route.team','outage','["billing", "infra", "legal"]',0,200,'ok','billing','billing',NULL,'["route"]',NULL,0,0.5,NULL,NULL,'[{"remedy": "try-all", "did": "forced"}]',NULL,NULL,1,100,5,0,0,0,2.17304599937051534652e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(3,'dec_1a2af26c5b108bca2a23bdc9652',1.79823488350590610508e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,0.0,NULL,'route.team',NULL,'["billing", "infra", "legal"]',0,200,'ok','billing','legal',NULL,'["route"]','try-all',1,1.0,NULL,NULL,'[{"remedy": "try-all", "did": "forced"}]',NULL,NULL,1,100,5,0,0,0,2.15481200211797840893e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(4,'dec_1a2af26c5b7888ca3975f49e873',1.7982348835111021995e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,0.0,NULL,'route.team','outage','["billing", "infra", "legal"]',0,200,'ok','billing','billing',NULL,'["route"]',NULL,0,1.0,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "left alone"}]',NULL,NULL,1,100,5,0,0,0,3.65446499927202239632e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(5,'dec_1a2af26c5bd4057f522c768da55',1798234883.51762,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,1.0,NULL,'route.team',NULL,'["billing", "infra", "legal"]',0,200,'ok','billing','infra',NULL,'["route"]','explore',1,0.447,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "overrode", "chance_of_best": 0.894}]',NULL,NULL,1,100,5,0,0,0,5.83607699809363111853e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(6,'dec_1a2af26c5c6acab85d3a800974f',1.79823488352641844747e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,0.0,NULL,'route.team','outage','["billing", "infra", "legal"]',0,200,'ok','billing','billing',NULL,'["route"]',NULL,0,1.0,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "left alone"}]',NULL,NULL,1,100,5,0,0,0,3.28673600233742035925e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(7,'dec_1a2af26c5cc646eaf3dab9e1ab7',1.79823488353227853775e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,1.0,NULL,'route.team',NULL,'["billing", "infra", "legal"]',0,200,'ok','billing','infra',NULL,'["route"]','explore',1,0.4445,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "overrode", "chance_of_best": 0.889}]',NULL,NULL,1,100,5,0,0,0,0.00376123599926359,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(8,'dec_1a2af26c5d27a18a4a572dc7277',1.79823488353872728345e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,0.0,NULL,'route.team','outage','["billing", "infra", "legal"]',0,200,'ok','billing','billing',NULL,'["route"]',NULL,0,1.0,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "left alone"}]',NULL,NULL,1,100,5,0,0,0,3.27461200140533037483e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(9,'dec_1a2af26c5d89748a40ea6f46a39',1.79823488354445934294e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,1.0,NULL,'route.team',NULL,'["billing", "infra", "legal"]',0,200,'ok','billing','infra',NULL,'["route"]','explore',1,0.446,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "overrode", "chance_of_best": 0.892}]',NULL,NULL,1,100,5,0,0,0,0.00365413500185241,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(10,'dec_1a2af26c5de513e166a1606aad3',1.79823488355071568487e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,0.0,NULL,'route.team','outage','["billing", "infra", "legal"]',0,200,'ok','billing','billing',NULL,'["route"]',NULL,0,1.0,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "left alone"}]',NULL,NULL,1,100,5,0,0,0,2.57608199899550527334e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(11,'dec_1a2af26c5e4ddbb858633a7cdea',1.79823488355644869806e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,1.0,NULL,'route.team',NULL,'["billing", "infra", "legal"]',0,200,'ok','billing','infra',NULL,'["route"]','explore',1,0.4485,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "overrode", "chance_of_best": 0.897}]',NULL,NULL,1,100,5,0,0,0,2.68089900055201724171e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(12,'dec_1a2af26c5e9d951e2d7f638a28a',1.7982348835610933304e+09,'chat','m','holdout','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,0.0,NULL,'route.team','outage','["billing", "infra", "legal"]',0,200,'ok','billing','billing',NULL,'["route"]',NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,1,100,5,0,0,0,1.77289599741925485432e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(13,'dec_1a2af26c5ec45da3f3544273a16',1.79823488356428432466e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,0.0,NULL,'route.team',NULL,'["billing", "infra", "legal"]',0,200,'ok','billing','billing',NULL,'["route"]',NULL,0,1.0,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "left alone"}]',NULL,NULL,1,100,5,0,0,0,1.6080870009318459779e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(14,'dec_1a2af26c5eff00cde9df141ccc0',1.79823488356725049016e+09,'chat','m','guarded','choice',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,NULL,NULL,'route.team','outage','["billing", "infra", "legal"]',0,200,'ok','billing','billing',NULL,'["route"]',NULL,0,0.519,NULL,NULL,'[{"remedy": "try-all", "did": "left alone"}, {"remedy": "explore", "did": "left alone"}]',NULL,NULL,1,100,5,0,0,0,2.12708999970345757901e-03,'Route this ticket.',NULL,NULL,NULL);
INSERT INTO "decisions" VALUES(15,'dec_1a2af26c5f238da140daeed7b53',1.7982348835706923008e+09,'chat','m','guarded','tools',NULL,'try-all + explore:budget=0.5 + tool-gate:draws=1',0.2,NULL,0,NULL,NULL,NULL,0,200,'ok',NULL,NULL,NULL,NULL,'tool-gate',1,NULL,'internal',0.75,'[{"remedy": "tool-gate", "did": "withheld", "class": "internal", "confidence": 0.75, "need": 0.25}]',NULL,NULL,2,200,10,1,100,5,3.68785800310433842241e-03,'What is the capital of France?','Paris.',NULL,'3aa5f854dce665bd5c1ab8ca');
CREATE TABLE rewards (
    choice TEXT, context TEXT, action TEXT,
    count INTEGER, total REAL, mean REAL, scatter REAL, binary INTEGER, place INTEGER,
    PRIMARY KEY (choice, context, action)
) WITHOUT ROWID;
INSERT INTO "rewards" VALUES('route.team','','billing',1,0.0,0.0,0.0,1,3);
INSERT INTO "rewards" VALUES('route.team','','infra',5,5.0,1.0,0.0,1,0);
INSERT INTO "rewards" VALUES('route.team','','legal',1,0.0,0.0,0.0,1,2);
INSERT INTO "rewards" VALUES('route.team','outage','billing',5,0.0,0.0,0.0,1,1);
CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "state" VALUES('draws','15');
INSERT INTO "state" VALUES('guarded/explore/{"allowed": null, "budget": 0.5, "version": 1}','{"choices": 10, "overrides": 4}');
INSERT INTO "state" VALUES('last/route.team','["billing", 0.0]');
INSERT INTO "state" VALUES('played/guarded/route.team/billing','1798234883.5021214');
INSERT INTO "state" VALUES('played/guarded/route.team/infra','1798234883.4928355');
INSERT INTO "state" VALUES('played/guarded/route.team/legal','1798234883.5062017');
INSERT INTO "state" VALUES('salt','"d940214bffa7871d"');
CREATE TABLE toolsets (digest TEXT PRIMARY KEY, tools TEXT NOT NULL, last INTEGER NOT NULL);
INSERT INTO "toolsets" VALUES('3aa5f854dce665bd5c1ab8ca','[{"type": "function", "function": {"name": "search", "parameters": {"type": "object", "properties": {"team": {"type": "string", "enum": ["billing", "infra", "legal"]}, "note": {"type": "string"}}}}}]',15);
COMMIT;
