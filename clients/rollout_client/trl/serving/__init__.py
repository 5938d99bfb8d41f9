"""A trainer's servers: starting and reaching them, and keeping the policy's weights on its own."""
