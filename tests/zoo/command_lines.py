import shlex

from softfuzz.core.settings import OPTIONS


def keywords(text):
    """The options of a command line, as those of `check`."""
    found, words = {}, iter(shlex.split(text))
    for word in words:
        name = word.removeprefix("--").replace("-", "_")
        if name == "param":
            found.setdefault("params", []).append(next(words))
        else:
            found[name] = next(words) if OPTIONS[name].placeholder else True
    return found
