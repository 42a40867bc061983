"""GET /openapi.json, made from the structs that check requests."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import msgspec

_RESPONSES = {"200": {"description": "The reply"}, "default": {"description": "An error"}}


def openapi_document(bodies: Mapping[str, type[msgspec.Struct]], plain_paths: list[str]) -> dict[str, Any]:
    schemas, components = msgspec.json.schema_components(bodies.values(), ref_template="#/components/schemas/{name}")
    paths: dict[str, Any] = {path: {"get": {"responses": _RESPONSES}} for path in plain_paths}
    for path, schema in zip(bodies, schemas, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": {"requestBody": body, "responses": _RESPONSES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "TensorFold", "version": metadata.version("tensorfold")},
        "paths": paths,
        "components": {"schemas": components},
    }
