"""The API's documentation page, and the bundled scripts that pages load."""

import gzip
import mimetypes
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from keepgate.http.calls import Refusal

_DOCS = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>keepgate API</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="static/swagger-ui.css">
<div id="api"></div>
<script src="static/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null});</script>
</html>
"""

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def docs() -> HTMLResponse:
    return HTMLResponse(_DOCS)


@router.get("/static/{name}")
def static(name: str, request: Request) -> Response:
    bundled = {item.name: item for item in (files("keepgate.http") / "static").iterdir()}
    media_type = mimetypes.guess_type(name)[0]
    headers = {"cache-control": "no-cache"}
    if name in bundled:
        return Response(bundled[name].read_bytes(), media_type=media_type, headers=headers)
    if f"{name}.gz" not in bundled:
        raise Refusal(404, "there is no such file; reload the page")
    content = bundled[f"{name}.gz"].read_bytes()
    if "gzip" in request.headers.get("accept-encoding", ""):
        headers["content-encoding"] = "gzip"
    else:
        content = gzip.decompress(content)
    return Response(content, media_type=media_type, headers=headers)
