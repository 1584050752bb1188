# Two replicas of a small model, on any machine:  serve run deploy/smollm2.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: wholeturn
    import_path: wholeturn.ray:build_app
    route_prefix: /
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      replicas: 2
      engine: local
      max_model_len: 4096
