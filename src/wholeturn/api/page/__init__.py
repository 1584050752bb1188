"""The page on which people try a request and see why its answer is what it is. Its files lie here."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": "application/json",
}
_HEADERS = {
    # Should a model's text ever be taken for markup, it still could not run or load anything.
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[Route]:
    found = [Route("/", _to_page), Route("/page", _to_page)]
    for file in files(__name__).iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = f"/page/{file.name}".removesuffix("index.html")
            found.append(Route(path, _sender(file.read_bytes(), media_type)))
    return found


async def _to_page(http: Request) -> Response:
    return RedirectResponse(f"{http.scope.get('root_path', '')}/page/")


def _sender(content: bytes, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    async def send(http: Request) -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return send
