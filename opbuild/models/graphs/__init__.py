"""The graph runner: `runner` decides, `tree` and `state` make its keys, `recording` replays."""
