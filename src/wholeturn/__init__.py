"""An LLM server whose structured output and tool calls can be relied on."""
