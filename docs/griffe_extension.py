"""What griffe2md must know to write `api.md`. Its settings are in `pyproject.toml`."""

import griffe


class PublicSignatures(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        """A constructor with no docstring is the library's own, so its parameters are private."""
        if "__init__" in cls.members and not cls["__init__"].has_docstring:
            del cls["__init__"]

    def on_function_instance(self, *, func, **_):
        """A default is shown as its value, not as the name of a private constant."""
        for parameter in func.parameters:
            if str(parameter.default).startswith("_"):
                parameter.default = func.module[str(parameter.default)].value
