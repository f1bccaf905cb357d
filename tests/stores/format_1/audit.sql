PRAGMA application_id=1095188821;
PRAGMA user_version=1;
BEGIN TRANSACTION;
CREATE TABLE audit_counts (step, start, audience, allowed, denied, failed, unrecorded,
        PRIMARY KEY (step, start, audience)) WITHOUT ROWID;
INSERT INTO "audit_counts" VALUES(60,1799999940,'reports',1,1,1,0);
INSERT INTO "audit_counts" VALUES(3600,1799996400,'reports',2,1,1,0);
INSERT INTO "audit_counts" VALUES(86400,1799971200,'reports',2,1,1,0);
CREATE TABLE audit_kinds (id INTEGER PRIMARY KEY, audience, outcome, reason);
INSERT INTO "audit_kinds" VALUES(1,'reports','allowed',NULL);
INSERT INTO "audit_kinds" VALUES(2,'reports','denied','approval_pending');
INSERT INTO "audit_kinds" VALUES(3,'reports','failed','KeyError');
CREATE TABLE audit_marks (id INTEGER PRIMARY KEY, filed, pruned, pruned_hash);
INSERT INTO "audit_marks" VALUES(1,4,1,X'7D73E34F328C070ECF6B414C5B9004905AC2B5B37E0CA54FF11E7CD643B6F1F5');
CREATE TABLE audit_records (seq INTEGER PRIMARY KEY, audit_id, time, audience, method,
        name, outcome, reason, caller, issuer, chain, duration, approved_by, hash NOT NULL, kind INTEGER);
INSERT INTO "audit_records" VALUES(2,'id-2',1799999997000000,'reports','tools/call','pay','denied','approval_pending','zoë','corp','[]',1250,'[]',X'0376A045B8954489CCF320775AD8053273EB74845DC532B256340B61354AD49E',2);
INSERT INTO "audit_records" VALUES(3,'id-3',1799999997500000,'reports','tools/call','pay','allowed',NULL,'zoë','corp','[["zoë","g1"]]',1250,'["ann"]',X'FF80C5B12C343F2ABBB8128A4657DB00DAFCA52FDD9FF030F2E2FA4869F12CE4',1);
INSERT INTO "audit_records" VALUES(4,'id-4',1799999999000000,'reports','tools/call','pay','failed','KeyError',NULL,NULL,'[]',1250,'[]',X'85561E4B97A228FA5F5AF784A025C1296CB9980BF0B876762739EBA33B5B59BF',3);
INSERT INTO "audit_records" VALUES(5,'dcb57e43220b69f88b1a3691',1799999998000000,'','audit/prune','1:7d73e34f328c070ecf6b414c5b9004905ac2b5b37e0ca54ff11e7cd643b6f1f5','allowed',NULL,'ann',NULL,'[]',0,'[]',X'7ACC7BE9F5A49173B9A5AC2CDB7FEEBBD71706886AB5829F0A343A5FCFF36BF7',NULL);
CREATE INDEX audit_by_audit_id ON audit_records (audit_id) WHERE kind IS NOT NULL;
CREATE INDEX audit_by_kind ON audit_records (kind, time) WHERE kind IS NOT NULL;
CREATE INDEX audit_by_caller ON audit_records (caller, kind, time) WHERE kind IS NOT NULL;
CREATE INDEX audit_by_name ON audit_records (name, kind, time) WHERE kind IS NOT NULL;
CREATE INDEX audit_by_caller_name ON audit_records (caller, name, kind, time) WHERE kind IS NOT NULL;
CREATE INDEX audit_kinds_by_value ON audit_kinds (audience, outcome, reason);
COMMIT;
