"""OpenAI's routes, with the options and fields that vLLM adds to them."""
