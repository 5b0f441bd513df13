"""What an op's author writes against: builders and inline sources."""
