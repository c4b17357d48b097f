# For `serve deploy` and `serve run`. The args are the flags of `podline serve`.
# HF_TOKEN, VLLM_API_KEY, PODLINE_ADMIN_KEY and PODLINE_DATABASE come from the environment of `ray start`.
# Beyond loopback the server doesn't start without VLLM_API_KEY, unless the args have `no-api-key: true`.
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000
  keep_alive_timeout_s: 620
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: '1'
      RAY_SERVE_HAPROXY_MAXCONN: '0'
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: '14400'
      RAY_SERVE_HAPROXY_H2_FE_MAX_CONCURRENT_STREAMS: '4096'
      RAY_SERVE_HAPROXY_METRICS_ENABLED: '0'
applications:
  - name: podline
    import_path: podline.cluster.application:build_app
    args:
      model: meta-llama/Llama-3.1-8B-Instruct
      max-model-len: 32768
      tpu: v6e-8
      compile-cache: /var/cache/podline/xla
