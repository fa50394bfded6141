"""The functions of the package itself, and their way to the binding."""
