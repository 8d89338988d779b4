"""Fuzz one of the readers in tests/damage.py with atheris, which is not among the dev packages.

    python scripts/fuzz_files.py TARGET FOLDER -max_total_time=60

FOLDER gets the corpus, and an input for each place where a fault is raised. Further options are
libFuzzer's.
"""

import os
import resource
import sys
import traceback
import warnings
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ["HEADRACE_CACHE"] = "off"
warnings.simplefilter("ignore")
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))

name, folder, *options = sys.argv[1:]
with atheris.instrument_imports(include=["headrace"]):
    from damage import TARGETS

    target, corpus = TARGETS[name], Path(folder, name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
        assert target.accepts(seed)  # which also imports what is imported lazily


def try_input(data):
    try:
        target.accepts(data)
    except Exception as fault:
        frame = traceback.extract_tb((fault.__cause__ or fault).__traceback__)[-1]
        place = f"{name}-{type(fault).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if not (kept := Path(folder, place)).exists():
            kept.write_bytes(data)
            print(f"FAULT {kept}: {fault!r:.200}", file=sys.stderr)


limits = ["-timeout=60", "-rss_limit_mb=4096", f"-artifact_prefix={folder}/{name}-"]
atheris.Setup([sys.argv[0], str(corpus), *limits, *options], try_input)
atheris.Fuzz()
