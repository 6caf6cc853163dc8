# The order matters: a quote inside "<br />" is deleted before the tag is looked for.
_REPLACEMENTS = (
    ("'", " ' "),
    ('"', ""),
    (".", " . "),
    ("<br />", " "),
    *((mark, f" {mark} ") for mark in ",()!?"),
    (";", " "),
    (":", " "),
)


def basic_english(text: str) -> list[str]:
    """The tokens that torchtext's tokenizer of this name gives."""
    text = text.lower()
    for old, new in _REPLACEMENTS:
        text = text.replace(old, new)
    return text.split()
