"""An adapter for each suite of environments. Each gives `reset` and `step`, and holds no loop."""
