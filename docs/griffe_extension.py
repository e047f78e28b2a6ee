"""How griffe should read our source, for the reference and for the tests of the public API."""

import griffe


class PublicSignatures(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        """A constructor with no docstring is the library's own, so its parameters are private."""
        if "__init__" in cls.members and not cls["__init__"].has_docstring:
            del cls["__init__"]

    def on_function_instance(self, *, func, **_):
        """A signature is shown as its caller sees it, with no name of a private constant."""
        for parameter in func.parameters:
            if str(parameter.default).startswith("_"):
                parameter.default = func.module[str(parameter.default)].value
        if any(each.callable_path == "contextlib.contextmanager" for each in func.decorators):
            func.returns = str(func.returns).replace("Iterator", "AbstractContextManager")

    def on_attribute_instance(self, *, attr, **_):
        """What a constructor assigns to an attribute is not a default."""
        if attr.labels == {"instance-attribute"}:
            attr.value = None
