"""What the compatibility tests share."""
