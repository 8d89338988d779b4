"""Times a call that `explain` has made, and writes its page."""

from __future__ import annotations

from pathlib import Path

from headrace.cli import kernel_times
from headrace.cli.page.content import content
from headrace.cli.page.render import render
from headrace.errors import Error
from headrace.formats.filesystem.drafts import write_file
from headrace.invocation.request import Invocation

_SECONDS = 0.3


def write_page(path: Path, model: Path, entry: Invocation, failure: Error | None) -> None:
    signature, kernels = entry.signature, []
    note = f"The call failed, and the page covers it up to there: {failure}" if failure else ""
    if not failure and signature._session.settings.backend == "native":
        try:
            kernels = kernel_times.time_kernels(entry, _SECONDS)
        except Error as error:
            note = f"The call failed when it was repeated for timing: {error}"
    call = signature._call_for(tuple(entry.inputs))
    page = render(content(f"{model} · {signature.name}", call, kernels, note))
    write_file(page.encode(), path)
