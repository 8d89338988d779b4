import runpy
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "scripts" / "generate_op_docs.py"


def test_the_page_is_current():
    script = runpy.run_path(str(SCRIPT))
    assert script["PAGE"].read_text("utf-8") == script["page"](), f"run {SCRIPT}"
