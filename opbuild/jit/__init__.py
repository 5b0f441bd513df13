"""The JIT engine: BuildSpec -> cache -> toolchain -> ninja -> loaded module."""
