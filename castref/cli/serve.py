"""`castref serve`."""

import argparse
import os
from typing import Any

from castref import extras
from castref.cli import common

_KEY = "CASTREF_API_KEY"


def register(commands: Any) -> None:
    example = "castref serve --model cast.safetensors --port 8000"
    parser = common.add_command(
        commands, "serve", run, "answer OpenAI's and Anthropic's APIs over HTTP", example, has_result=False
    )
    common.add_model(parser)
    parser.add_argument("--host", help="default: 127.0.0.1, which only this machine can reach")
    parser.add_argument("--port", type=int, help="0 takes any free one (default: 8000)")
    key = parser.add_mutually_exclusive_group()
    key.add_argument("--api-key", help=f"that clients must send (default: ${_KEY}, or none on the loopback)")
    key.add_argument("--no-api-key", action="store_true", help="serve without a key, even off the loopback")
    meaning = (
        "a name or address that a server with no key answers to, or * for all; may be repeated (default: loopback)"
    )
    parser.add_argument("--allow-host", action="append", metavar="HOST", help=meaning)
    parser.add_argument(
        "--name", help="that replies give; any is answered (default: the model's file name, without its ending)"
    )
    meaning = "whose web pages may call the server, or * for all; may be repeated (default: none)"
    parser.add_argument("--cors-origin", action="append", metavar="ORIGIN", help=meaning)
    parser.add_argument("--batch", type=int, help="choices decoded together (default: 8)")
    parser.add_argument("--queue", type=int, help="requests that may wait; more get 429 (default: 64)")
    parser.add_argument("--max-body", type=int, help="bytes of a request; more get 413 (default: 1048576)")
    parser.add_argument("--kv-memory", type=int, help="bytes for all KV caches (default: half of the spare memory)")
    parser.add_argument("--shutdown-seconds", type=float, help="for replies to finish after SIGTERM (default: 5)")
    common.add_chat_template(parser)
    common.add_bits(parser)
    common.add_device(parser)
    common.add_kv_dtype(parser)
    common.add_context(parser, "the model's limit")


def run(arguments: argparse.Namespace) -> None:
    extras.require("serve")
    from castref.interop.server import serve

    given = common.options(arguments)
    if not given.get("no_api_key"):
        given.setdefault("api_key", os.environ.get(_KEY))
    serve(**given)
