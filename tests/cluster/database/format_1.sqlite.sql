BEGIN TRANSACTION;
CREATE TABLE podline_adapters (
	server TEXT NOT NULL,
	model TEXT NOT NULL,
	base TEXT NOT NULL,
	name TEXT NOT NULL,
	source JSON NOT NULL,
	digest TEXT NOT NULL,
	base_model_name TEXT,
	PRIMARY KEY (server, model, base, name)
);
INSERT INTO "podline_adapters" VALUES('podline@127.0.0.1:8000','chat','88083ae1edf9','sql''; DROP TABLE podline_adapters; --','{"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}','d1','chat');
CREATE TABLE podline_configs (
	server TEXT NOT NULL,
	number INTEGER NOT NULL,
	previous INTEGER,
	revisions JSON NOT NULL,
	created_at DOUBLE NOT NULL,
	PRIMARY KEY (server, number)
);
INSERT INTO "podline_configs" VALUES('podline@127.0.0.1:8000',1,NULL,'[["chat", 1]]',1.79880398056495594983e+09);
INSERT INTO "podline_configs" VALUES('podline@127.0.0.1:8000',2,1,'[["embed", 2], ["chat", 1]]',1798803980.57325);
CREATE TABLE podline_format (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT podline_format_pkc PRIMARY KEY (version_num)
);
INSERT INTO "podline_format" VALUES('1');
CREATE TABLE podline_revisions (
	server TEXT NOT NULL,
	model TEXT NOT NULL,
	number INTEGER NOT NULL,
	release TEXT NOT NULL,
	build TEXT NOT NULL,
	settings JSON NOT NULL,
	files JSON NOT NULL,
	adapters JSON NOT NULL,
	chips JSON NOT NULL,
	PRIMARY KEY (server, model, number)
);
INSERT INTO "podline_revisions" VALUES('podline@127.0.0.1:8000','embed',2,'','','{"model": "embed", "replicas": "0:2"}','{"model": {"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "generation": {}}','[]','{"both": ["", 1]}');
INSERT INTO "podline_revisions" VALUES('podline@127.0.0.1:8000','chat',1,'release','build','{"model": "org/model", "served_model_name": ["chat"], "chat_template": "\u0000 \ud800 %s :x \u6771\u4eac", "prefill": {"replicas": "1:2", "pp": 2}, "decode": {}, "tpu": "v6e-8"}','{"model": {"name": "org/model", "commit": "abc123", "path": null, "download_dir": "/downloads", "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "tokenizer": {"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "draft": {"name": "org/model", "commit": "abc123", "path": null, "download_dir": "/downloads", "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "generation": {"temperature": 0.5, "eos_token_id": [2]}}','[{"name": "sql''; DROP TABLE podline_adapters; --", "base_model_name": "chat", "source": {"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "digest": "d1"}]','{"prefill": ["v6e-8", 16], "decode": ["v6e-8", 8]}');
CREATE TABLE podline_servers (
	server TEXT NOT NULL,
	owner TEXT NOT NULL,
	seen_at DOUBLE NOT NULL,
	launch TEXT NOT NULL,
	config INTEGER,
	PRIMARY KEY (server)
);
INSERT INTO "podline_servers" VALUES('podline@127.0.0.1:8000','first',1.7988039805678808689e+09,'launch',2);
CREATE TABLE podline_tunings (
	server TEXT NOT NULL,
	model TEXT NOT NULL,
	base TEXT NOT NULL,
	owner TEXT NOT NULL,
	modules JSON NOT NULL,
	PRIMARY KEY (server, model, base)
);
INSERT INTO "podline_tunings" VALUES('podline@127.0.0.1:8000','chat','88083ae1edf9','first','{"flagged": "d0 org/flagged"}');
CREATE TABLE podline_weights (
	server TEXT NOT NULL,
	model TEXT NOT NULL,
	base TEXT NOT NULL,
	version INTEGER NOT NULL,
	source JSON NOT NULL,
	PRIMARY KEY (server, model, base)
);
INSERT INTO "podline_weights" VALUES('podline@127.0.0.1:8000','chat','88083ae1edf9',3,'{"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}');
COMMIT;
