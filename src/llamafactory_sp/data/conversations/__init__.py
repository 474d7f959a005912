"""What a row means, whatever its file's layout: the one message type."""
