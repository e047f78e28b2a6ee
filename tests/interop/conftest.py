import os

# JAX would otherwise take most of the card, in this process and in each child.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
