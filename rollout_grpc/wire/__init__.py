"""Values to messages and errors to statuses, and back. Both the server and the client use it."""
