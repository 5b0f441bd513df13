"""Building ahead of time: bundles, wheels and setuptools."""
