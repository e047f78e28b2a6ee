"""`python -m dnnl_mem` is the `dnnl-mem` command."""

import sys

from dnnl_mem.cli import main

if __name__ == "__main__":
    sys.exit(main())
