"""The built-in accelerators. They are found through entry points, like any other."""
