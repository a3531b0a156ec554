"""The routes that web/mask_editor.js and web/load_folder.js query."""

from aiohttp import web

from ..comfy_compat.server import add_get_route
from ..image_io.batch_directory import PhotoDirectory
from ..image_io.mask_editor import get_preview_media_type, render_preview
from ..image_io.results import ResultDirectory
from .photos import get_roots


def add_photo_routes() -> None:
    add_get_route("/plumbline/view", _get_photo_view)
    add_get_route("/plumbline/rest", _get_pending_photos)


def _get_photo_view(request: web.Request) -> web.StreamResponse:
    path, channel = get_roots().resolve_read_path(request.query.get("photo", "")), request.query.get("channel", "")
    if not channel and (media_type := get_preview_media_type(path)):
        return web.FileResponse(path, headers={"Content-Type": media_type, "Cache-Control": "no-cache"})
    return web.Response(body=render_preview(path, channel, "alpha_is_mask" in request.query), content_type="image/png")


def _get_pending_photos(request: web.Request) -> web.StreamResponse:
    roots = get_roots()
    directory = PhotoDirectory.from_name(roots, request.query.get("folder", ""))
    pending = directory.list_pending_indices(
        ResultDirectory(roots.resolve_output_directory(request.query.get("results", "")))
    )
    return web.json_response({"rest": pending, "total": len(directory.photos)}, headers={"Cache-Control": "no-store"})
