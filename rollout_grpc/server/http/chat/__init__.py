"""What the chat routes of all dialects share: one request, and one way of answering it."""
