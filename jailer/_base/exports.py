"""Gives the public classes their public path, such as `jailer.Policy`."""

from typing import ForwardRef, TypeVar

_Class = TypeVar("_Class", bound=type)


def public(cls: _Class) -> _Class:
    """Makes tracebacks, reprs and pickles name the class as `jailer.Name`. It goes above `@dataclass`."""
    # get_type_hints() looks a string up in `cls.__module__`, so each is tied to the module that wrote it.
    annotations = vars(cls).get("__annotations__", {})
    for name, annotation in annotations.items():
        text = annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else annotation
        if isinstance(text, str):
            annotations[name] = ForwardRef(text, module=cls.__module__, is_class=True)
    cls.__module__ = "jailer"
    return cls
