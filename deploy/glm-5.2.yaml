# GLM-5.2 on two machines of 8 GPUs, with three draft tokens a step:  serve run deploy/glm-5.2.yaml
# This listens on every interface. Set VLLM_API_KEY, or api_key below, unless the network is private.
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: wholeturn
    import_path: wholeturn.ray:build_app
    route_prefix: /
    args:
      model: zai-org/GLM-5.2-FP8
      served_model_name: glm-5.2
      replicas: 2
      engine: vllm
      tensor_parallel_size: 8
      speculative_config:
        method: mtp
        num_speculative_tokens: 3
      tool_call_parser: glm47
      reasoning_parser: glm45
