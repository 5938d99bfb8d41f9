"""Images: decoding, processing, placeholders and the vision encoder."""
