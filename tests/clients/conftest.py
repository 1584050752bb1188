"""Real clients against the real server and model. Nothing here may report to a vendor."""

import os

import httpx
import pytest

os.environ.update(
    ANTHROPIC_OPEN_TELEMETRY="false",
    DO_NOT_TRACK="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)


@pytest.fixture(scope="session")
def model_name(server_url):
    return httpx.get(f"{server_url}/v1/models").json()["data"][0]["id"]
