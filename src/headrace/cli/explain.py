"""`headrace explain`. Programs are found as a call runs, so it makes the call once."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from headrace.cli.emit import STAGES, texts_of
from headrace.cli.options import (
    PATH,
    json_option,
    loaded,
    model_to_run,
    request_options,
    writing_to,
)
from headrace.cli.output import counted, say, say_json, say_table, short_name
from headrace.errors import Error
from headrace.invocation.request import Request, prepare
from headrace.invocation.source import Source
from headrace.runtime.log import Log


@click.command("explain")
@model_to_run
@request_options
@click.option("--emit", type=click.Choice(STAGES), help="Print this stage instead.")
@click.option("--html", metavar="FILE", type=PATH, help="Also write a page with graph and times.")
@json_option
def command(
    source: Source, request: Request, emit: str | None, html: Path | None, as_json: bool
) -> None:
    if html:
        source = writing_to(html, source, request)
    failure: Error | None = None
    with loaded(source, keep_programs=emit is not None) as model:
        entry = prepare(model, request)
        log = entry.signature._log
        try:
            if html or emit != "graph":
                entry()
        except Error as error:
            if not (log.compiled or log.on_host):
                raise
            failure = error
        texts = texts_of(emit, model._session, entry.function, log.programs) if emit else []
        if html:
            from headrace.cli.page.write import write_page

            write_page(html, source.path, entry, failure)
    report = {"stage": emit, "texts": texts} if emit else _report(log)
    if as_json:
        say_json(report | {"error": failure and str(failure)})
    elif emit:
        for line in "\n".join(texts or ["Nothing was compiled."]).split("\n"):
            say(line.expandtabs())
    else:
        _say_report(report)
    if failure:
        advice = "" if request.inputs else " Random inputs may be the cause; try --input."
        failure.args = (f"{failure}\nThe report covers the call up to there.{advice}",)
        raise failure


def _report(log: Log) -> dict[str, Any]:
    return {
        "programs": [asdict(compilation) for compilation in log.compilations],
        "compiled": [
            {"function": function, "node": name, "op": node.op}
            for (function, name), node in log.compiled.items()
        ],
        "host": [
            {"function": function, "node": name, "op": node.op, "reason": reason}
            for (function, name), (node, reason) in log.on_host.items()
        ],
    }


def _say_report(report: dict[str, Any]) -> None:
    programs, compiled, hosted = report["programs"], report["compiled"], report["host"]
    into = f"{counted(len(compiled), 'node')} compiled into {counted(len(programs), 'program')}"
    say(f"{into}; {counted(len(hosted), 'node')} on the host.")
    if programs:
        say()
        say("Programs")
        say_table((p["function"], counted(p["nodes"], "node"), _cause(p)) for p in programs)
    if compiled:
        say()
        say("Compiled")
        _say_by_op(compiled)
    for reason in dict.fromkeys(node["reason"] for node in hosted):
        say()
        say(f"On the host, because {reason}")
        _say_by_op([node for node in hosted if node["reason"] == reason])


def _cause(program: dict[str, Any]) -> str:
    symbols = ", ".join(program["symbols"])
    return f"{program['reason']}; open sizes: {symbols}" if symbols else str(program["reason"])


def _say_by_op(nodes: list[dict[str, str]]) -> None:
    rows = []
    for op, count in Counter(node["op"] for node in nodes).most_common():
        first = next(node for node in nodes if node["op"] == op)
        inside = "" if first["function"] == "main" else f" in {first['function']}"
        rows.append(
            (op, count, short_name(first["node"]) + inside + (", ..." if count > 1 else ""))
        )
    say_table(rows)
