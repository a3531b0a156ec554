"""The manual, the scripts and the front-end code use no route or flag that ComfyUI deprecates."""

import re

from environment import ROOT
from harness.releases import requires_current

ROUTES = "prompt|history|view|upload|queue|interrupt|object_info|free|system_stats|plumbline/"


def test_manual_prefixes_every_route_with_api():
    pages = [*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("web/docs/*.md")]
    pattern = re.compile(rf"(?:GET |POST |`|\}}|:\d{{4}})/(?:{ROUTES})\S*|--disable-api-nodes")
    assert {page.name: uses for page in pages if (uses := pattern.findall(page.read_text("utf-8")))} == {}


@requires_current("deprecation warning for routes and flags")
def test_server_logs_no_deprecation_warning(server):
    """The log covers the server's flags and every request of the tests that ran before this one."""
    graph = server.create_graph()
    graph.run_and_capture(graph.EmptyImage(width=8, height=8))
    log = server.client.log.read_text(errors="replace")
    assert re.findall(r".*(?:DEPRECATION WARNING|--\S+ is deprecated).*", log) == []
