"""Running one of our modules in another process."""

import sys


def python_call(module: str) -> list[str]:
    """With -m, a file of the user's in the working directory could shadow a module that we import."""
    source = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()"
    return [sys.executable, "-c", source]
