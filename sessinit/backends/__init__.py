"""Models: listing and assigning their variables. Most private access to the frameworks is here.

`kinds.py` turns the user's object into the `Target` of `target.py`. For that, `objects.py` walks the object,
`variables.py` and `optimizers.py` describe what it holds, and `naming.py` and `flat_state.py` give names and roles.
Each framework has a folder, whose `backend.py` is imported by `frameworks.py` on first use. `keras/` serves all three.
"""

from sessinit.backends import fast_paths  # noqa: F401  (it notes the process, before any fork)
