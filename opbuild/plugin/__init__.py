"""The accelerator interface, and how accelerators and their builders are found."""
