"""Anthropic's Messages API, without its hosted tools."""
