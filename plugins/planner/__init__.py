"""From a quantised graph to launch plans and their cubins."""
