"""What a step costs the host, apart from the model's arithmetic."""
