"""OpenAI's Responses API, without its stored state and its hosted tools."""
