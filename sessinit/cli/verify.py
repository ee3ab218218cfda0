"""sessinit verify"""

import argparse

from sessinit.cli.output import FINDING, Output, statistics
from sessinit.core import dtypes
from sessinit.core.errors import SessInitError
from sessinit.core.text import counted
from sessinit.loading import progress
from sessinit.report.render import BOLD, GREEN, RED, YELLOW
from sessinit.sources.locate import locate


def run(arguments: argparse.Namespace) -> Output:
    findings = []
    with locate(arguments.path).open() as source:
        total = sum(entry.nbytes for entry in source.entries.values())
        with progress.bar("Verifying", total, None) as advance:
            for name, entry in source.entries.items():
                try:
                    source.tensors[name].check()
                    stats = statistics(source.read(name)) if dtypes.kind(entry.dtype) in ("float", "complex") else {}
                    counts = [
                        f"{stats[key]:,} {word}"
                        for key, word in (("nan", "NaN"), ("inf", "infinite"))
                        if stats.get(key)
                    ]
                    problem = " and ".join(counts)
                except SessInitError as error:
                    problem = str(error)
                if problem:
                    findings.append({"name": entry.label, "problem": problem})
                advance(entry.nbytes)
        checksummed = all(tensor.checksummed for tensor in source.tensors.values())
    data = {
        "path": source.path,
        "format": source.format,
        "entries": len(source.entries),
        "checksums": checksummed,
    }
    result = Output({**data, "ok": not findings, "findings": findings}, status=FINDING * bool(findings))
    result.say(f"{source.path}: {source.format}, {counted(len(source.entries), 'entry')}", BOLD)
    result.lines += [(f"{finding['name']}: {finding['problem']}", RED) for finding in findings]
    if not checksummed:
        result.say("This format has no checksums, so a changed value would go unnoticed.", YELLOW)
    if not findings:
        result.say("OK: " + "all checksums match; " * checksummed + "no NaN or infinity.", GREEN)
    result.say_remarks(source.notes, source.warnings)
    return result
