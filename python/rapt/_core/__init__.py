"""What needs neither the binding nor a framework: types, the signature, and system libraries."""
