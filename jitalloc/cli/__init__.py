"""The `jitalloc` command: it parses, calls the library and prints."""

import json
import os
import sys
from collections.abc import Sequence

from jitalloc.cli.parser import build_parser
from jitalloc.errors import JitallocError
from jitalloc.support.text import printable

_BAD_INPUT, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    try:
        arguments = build_parser().parse_args(argv)
        answer = arguments.run(arguments)
        text = json.dumps(answer.to_dict()) if arguments.json else str(answer)
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except JitallocError as error:
        print(f"jitalloc: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # else Python reports it again
        return _BROKEN_PIPE
    return 0
