"""Ctrl-C at a chosen point."""

import itertools
import sys


def interrupted(action, point):
    """Run it with Ctrl-C at the nth start of one of castref's functions or return from C, where Python takes signals.

    Returns False if it finished before that point.
    """
    points = itertools.count()

    def watch(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("castref")
        if ours and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False
