"""An HTTP server for OpenAI's and Anthropic's APIs."""

from castref.interop.server.app import create_app
from castref.interop.server.listener import serve

__all__ = ["create_app", "serve"]
