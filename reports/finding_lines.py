"""One finding, for a reader who has never heard of softfuzz.

In order: what is wrong, on what input, whether ordinary inputs meet it, why, how to fix it, and
how to accept it.
"""

import math
import shlex

from ..core.records import REALISTIC, Cell, Finding, Trigger
from .interface import COMMAND_LINE, Interface
from .text import LABEL_WIDTH, labelled, number, printable, wrapped

REAL = f"within ±{REALISTIC:g}"
# What a user promises, or allows, with each option that `passes_with` may hold.
_MEANINGS = {
    "--max-abs": "no value lies beyond ±{}",
    "--max-n": "no row is longer than {}",
    "--max-rows": "no batch has more than {} rows",
    "--no-nan": "no logit is NaN or +inf",
    "--no-masks": "no logit is -inf",
    "--square": "there are as many queries as keys",
    "--in-place": "the kernel may overwrite its arguments",
    "--grade fused": "errors may grow with the size of the logits, as in many fused kernels",
    "--grade stable": "tiny results need not be accurate to their last digits",
    "--accuracy": "each result may be off by a share of {}",
    "--inside": "its steps may be as coarse as {}",
}


def title(cell: Cell) -> str:
    return printable(f"{cell.implementation}  {cell.op}  {cell.dtype}")


def finding_lines(cell: Cell, finding: Finding, interface: Interface = COMMAND_LINE) -> list[str]:
    known = finding.status == "known"
    news = "new since the baseline: " if cell.gated and not known and not cell.recorded else ""
    head = f"{'KNOWN' if known else 'FAIL'}  {news}{title(cell)}: {finding.symptom}"
    lines = wrapped(head, hanging="      ")
    for label, texts in parts(cell, finding, interface).items():
        for at, text in enumerate(texts):
            lines += labelled("" if at else label, text)
    if interface.run_file and not known:
        command = f"softfuzz replay {shlex.quote(interface.run_file)}"
        lines.append(printable("  to see again:".ljust(LABEL_WIDTH) + command))
    return lines


def parts(
    cell: Cell, finding: Finding, interface: Interface = COMMAND_LINE
) -> dict[str, list[str]]:
    """The paragraphs under a finding's first line, by their labels."""
    last = finding is cell.findings[-1]
    cause = finding.cause and f"{finding.cause}. {finding.mistake}"
    of_examples = cell.settings.task or (cell.settings.reference and cell.settings.like)
    found = {
        "on input": _input(finding),
        "who meets it": [" ".join(_reach(finding, of_logits=not of_examples))],
        "likely cause": [cause or ""],
        "to fix it": [interface.spelled(finding.remedy)],
        "to accept it": [interface.spelled(_accepting(cell.passes_with))] if last else [],
    }
    return {label: texts for label, texts in found.items() if any(texts)}


def _input(finding: Finding) -> list[str]:
    lines = [f"{name} = {text}" for name, text in finding.shown.items()]
    notes = {
        'Here "v × k" is k copies of v.': any(" × " in line for line in lines),
        f"It is cut down from {finding.origin}.": finding.origin.startswith("row "),
        f"The report's folder has all of it, in {finding.file}.": finding.file,
        # A run of format 1 or 2 has its values apart from its symptom.
        f"{finding.position} is {finding.got}, and should be {finding.expected}.": (
            finding.position not in finding.symptom
        ),
    }
    return [*lines, " ".join(note for note, applies in notes.items() if applies)]


def _reach(finding: Finding, of_logits: bool) -> list[str]:
    """Whether ordinary inputs meet it, where it starts, and what takes it away."""
    error, sentences, triggers = finding.realistic_error, [], finding.triggers
    if finding.ordinary:
        sentences.append("Everyone: it fails on ordinary random inputs too.")
    elif finding.realistic and finding.ordinary is False:
        start = "Real models may: logits" if of_logits else "Values"
        harm = f", for errors of up to {number(error, 2)}" if 0 < (error or 0) < math.inf else ""
        sentences.append(f"{start} {REAL} are enough{harm}.")
    elif error is not None and not finding.realistic:
        sentences.append(f"Only extreme inputs: values {REAL} pass.")
    if finding.magnitude_onset:
        sentences.append(f"It starts at logits of about {number(finding.magnitude_onset, 3)}.")
    if finding.onset:
        sentences.append(f"It starts at rows of {finding.onset}.")
        triggers = tuple(each for each in triggers if each != Trigger.LONG_ROWS)
    if finding.longest:
        sentences.append(f"It fails only on rows of up to {finding.longest}.")
    if triggers:
        sentences.append(f"It goes away when {', or when '.join(triggers)}.")
    if finding.change:
        sentences.append(f"When the baseline was recorded, {finding.change}.")
    return sentences


def _accepting(options: str) -> str:
    if not options:
        return ""
    meanings = []
    for option in (f"--{each.strip()}" for each in options.split("--")[1:]):
        flag, _, value = option.partition(" ")
        meaning = _MEANINGS.get(option) or _MEANINGS.get(flag, "that other function is meant")
        meanings.append(meaning.format(value))
    return f"It passes with: {options} ({'; '.join(meanings)})"
