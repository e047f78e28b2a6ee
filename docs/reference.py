"""Print the reference, `api.md`, as griffe2md makes it from the docstrings. `make reference` runs this."""

import re

import griffe2md

MODULES = [
    "dnnl_mem",
    "dnnl_mem.interop.torch",
    "dnnl_mem.interop.cupy",
    "dnnl_mem.testing",
    "dnnl_mem.typing",
]

print("<!-- `make reference` writes this page from the docstrings. -->")
for module in MODULES:
    page = griffe2md.render_package_docs(module, griffe2md.load_config(), format_md=True)
    # A heading's anchor has no dots or capitals, on GitHub and in most other viewers.
    page = re.sub(r"\]\(#[\w.]+", lambda link: link[0].replace(".", "").lower(), page)
    print(f"\n{page}", end="")
