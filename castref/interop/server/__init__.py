"""An HTTP server for OpenAI's completion and chat routes."""

from castref.interop.server.app import create_app
from castref.interop.server.listener import serve

__all__ = ["create_app", "serve"]
