CREATE TABLE public.podline_adapters (
    server text NOT NULL,
    model text NOT NULL,
    base text NOT NULL,
    name text NOT NULL,
    source json NOT NULL,
    digest text NOT NULL,
    base_model_name text
);
CREATE TABLE public.podline_configs (
    server text NOT NULL,
    number integer NOT NULL,
    previous integer,
    revisions json NOT NULL,
    created_at double precision NOT NULL
);
CREATE TABLE public.podline_format (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.podline_revisions (
    server text NOT NULL,
    model text NOT NULL,
    number integer NOT NULL,
    release text NOT NULL,
    build text NOT NULL,
    settings json NOT NULL,
    files json NOT NULL,
    adapters json NOT NULL,
    chips json NOT NULL
);
CREATE TABLE public.podline_servers (
    server text NOT NULL,
    owner text NOT NULL,
    seen_at double precision NOT NULL,
    launch text NOT NULL,
    config integer
);
CREATE TABLE public.podline_tunings (
    server text NOT NULL,
    model text NOT NULL,
    base text NOT NULL,
    owner text NOT NULL,
    modules json NOT NULL
);
CREATE TABLE public.podline_weights (
    server text NOT NULL,
    model text NOT NULL,
    base text NOT NULL,
    version integer NOT NULL,
    source json NOT NULL
);
INSERT INTO public.podline_adapters VALUES ('podline@127.0.0.1:8000', 'chat', '88083ae1edf9', 'sql''; DROP TABLE podline_adapters; --', '{"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}', 'd1', 'chat');
INSERT INTO public.podline_configs VALUES ('podline@127.0.0.1:8000', 1, NULL, '[["chat", 1]]', 1798803981.5958917);
INSERT INTO public.podline_configs VALUES ('podline@127.0.0.1:8000', 2, 1, '[["embed", 2], ["chat", 1]]', 1798803981.6162453);
INSERT INTO public.podline_format VALUES ('1');
INSERT INTO public.podline_revisions VALUES ('podline@127.0.0.1:8000', 'embed', 2, '', '', '{"model": "embed", "replicas": "0:2"}', '{"model": {"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "generation": {}}', '[]', '{"both": ["", 1]}');
INSERT INTO public.podline_revisions VALUES ('podline@127.0.0.1:8000', 'chat', 1, 'release', 'build', '{"model": "org/model", "served_model_name": ["chat"], "chat_template": "\u0000 \ud800 %s :x \u6771\u4eac", "prefill": {"replicas": "1:2", "pp": 2}, "decode": {}, "tpu": "v6e-8"}', '{"model": {"name": "org/model", "commit": "abc123", "path": null, "download_dir": "/downloads", "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "tokenizer": {"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "draft": {"name": "org/model", "commit": "abc123", "path": null, "download_dir": "/downloads", "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "generation": {"temperature": 0.5, "eos_token_id": [2]}}', '[{"name": "sql''; DROP TABLE podline_adapters; --", "base_model_name": "chat", "source": {"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}, "digest": "d1"}]', '{"prefill": ["v6e-8", 16], "decode": ["v6e-8", 8]}');
INSERT INTO public.podline_servers VALUES ('podline@127.0.0.1:8000', 'first', 1798803981.607643, 'launch', 2);
INSERT INTO public.podline_tunings VALUES ('podline@127.0.0.1:8000', 'chat', '88083ae1edf9', 'first', '{"flagged": "d0 org/flagged"}');
INSERT INTO public.podline_weights VALUES ('podline@127.0.0.1:8000', 'chat', '88083ae1edf9', 3, '{"name": "~/step-200", "commit": null, "path": "/home/gr\u00fc\u00dfe/step-200", "download_dir": null, "small_files": [["config.json", 7, "c0ffee", 0]], "weight_files": [["model.safetensors", 1099511627776, "f00d", 1700000000000000001]]}');
ALTER TABLE ONLY public.podline_adapters
    ADD CONSTRAINT podline_adapters_pkey PRIMARY KEY (server, model, base, name);
ALTER TABLE ONLY public.podline_configs
    ADD CONSTRAINT podline_configs_pkey PRIMARY KEY (server, number);
ALTER TABLE ONLY public.podline_format
    ADD CONSTRAINT podline_format_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.podline_revisions
    ADD CONSTRAINT podline_revisions_pkey PRIMARY KEY (server, model, number);
ALTER TABLE ONLY public.podline_servers
    ADD CONSTRAINT podline_servers_pkey PRIMARY KEY (server);
ALTER TABLE ONLY public.podline_tunings
    ADD CONSTRAINT podline_tunings_pkey PRIMARY KEY (server, model, base);
ALTER TABLE ONLY public.podline_weights
    ADD CONSTRAINT podline_weights_pkey PRIMARY KEY (server, model, base);
