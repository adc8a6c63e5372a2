"""What a label may be, for the service that stores labels and the one that limits keys to them."""

import re

# Labels go into URLs, logs and terminals, and are copied into every event and operation.
MAX_LABEL_KEY_LENGTH = 63
MAX_LABEL_VALUE_LENGTH = 256

LABEL_KEY = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._/-]{{0,{MAX_LABEL_KEY_LENGTH - 1}}}")
LABEL_KEY_RULE = (
    f"a key is 1 to {MAX_LABEL_KEY_LENGTH} letters, digits, '.', '_', '/' and '-', "
    "and begins with a letter or digit"
)


def is_label(key: str, value: str) -> bool:
    fits = len(value) <= MAX_LABEL_VALUE_LENGTH and value.isprintable()
    return fits and LABEL_KEY.fullmatch(key) is not None
