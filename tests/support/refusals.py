"""The test for bad input."""

import gc
import sys

import pytest


def reference_counts(objects):
    """Of the arrays among `objects`, and of the arrays that they wrap. Numbers and None are shared with everyone."""
    arrays = [item for item in objects if hasattr(item, "__dlpack__") or type(item) in (list, object)]
    return [sys.getrefcount(item) for item in (*arrays, *(item.array for item in arrays if hasattr(item, "array")))]


def assert_refused(function, args, name, errors=(ValueError, TypeError), **options):
    """The call raises one of `errors`, matching the word `name`, and keeps no reference. Returns the message."""
    before = reference_counts(args)
    with pytest.raises(errors, match=rf"\b(?:{name})\b") as caught:
        function(*args, **options)
    message = str(caught.value)
    del caught  # Its traceback holds the arguments.
    if reference_counts(args) != before:
        gc.collect()
    assert reference_counts(args) == before, f"a reference leaked with: {message}"
    return message
