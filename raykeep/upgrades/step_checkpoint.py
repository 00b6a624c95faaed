"""Lists the versions of a training's checkpoint at the level Steps, and of its first draws.

Its skeleton is that of an actor's checkpoint, and carries that format's version too.
"""

from raykeep.util.formats import Format

FORMAT: Format[None] = Format()
