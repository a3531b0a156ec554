"""The route that web/convert/ queries."""

from aiohttp import web

from ..comfy_compat.server import add_get_route
from ..loading.detection.file_descriptions import describe_file


def add_convert_routes() -> None:
    add_get_route("/plumbline/file_description", _get_file_description)


def _get_file_description(request: web.Request) -> web.StreamResponse:
    return web.json_response(describe_file(request.query.get("name", "")))
