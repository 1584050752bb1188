# wholeturn beside the vLLM of vLLM's own image. From the root of a clone:
#   docker build -f deploy/Dockerfile --build-arg VLLM_VERSION=0.35.0 -t wholeturn .
ARG VLLM_VERSION=0.35.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

COPY pyproject.toml README.md /tmp/wholeturn/
COPY src /tmp/wholeturn/src
# With the vllm extra, pip keeps to the versions that the image's vLLM needs.
RUN python3 -m pip install --no-cache-dir "/tmp/wholeturn[vllm,otel]" && rm -r /tmp/wholeturn

EXPOSE 8000
ENTRYPOINT ["wholeturn", "serve", "--host", "0.0.0.0"]
