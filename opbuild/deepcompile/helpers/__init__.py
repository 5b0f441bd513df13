"""Facts about FX graphs and their values, for writers of passes."""
