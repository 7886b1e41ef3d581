"""Tools for developers. They run from the checkout's root, and are not in the wheel."""
