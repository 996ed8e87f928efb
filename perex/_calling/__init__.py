"""The calling convention that every transform shares."""
