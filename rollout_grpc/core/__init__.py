"""Plain values and errors that the server and the client share. No torch, no protobuf."""
