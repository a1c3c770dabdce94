import re

from tests.rig import ROOT


def test_the_command_line_and_the_server_open_no_connection():
    files = [file for package in ("cli", "web") for file in (ROOT / "orchestrator" / package).rglob("*.py")]
    opening = re.compile(r"\.(connect|transaction)\(|\b(viewing|writing)\(")
    assert files and [file.name for file in files if opening.search(file.read_text())] == []
