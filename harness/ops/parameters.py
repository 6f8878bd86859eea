"""The values that each parameter of an op may take."""

from ..core.readers import POSITIVE, SWITCH, Reader, number, one_of, whole_number

READERS: dict[str, Reader] = {
    "softcap": POSITIVE,
    "temperature": POSITIVE,
    "label_smoothing": number(lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    "ignore_index": whole_number(-(2**63), 2**63 - 1),
    "z_loss": number(lambda value: value >= 0, "a finite number, 0 or more"),
    "causal": SWITCH,
    "head_size": whole_number(1, 1024),
    "scale": POSITIVE,
    "window": whole_number(1),
    "group": whole_number(1, 64),
    "align": one_of("align", ("top-left", "bottom-right")),
    "layout": one_of("layout", ("bhsd", "bshd")),
}
