"""Files that are not on a local disk.

A `Store` is one kind of file system: `web`, `fsspec_stores` or `gfile`. `files.store_for` picks it for a path, and a
`Mirror` keeps what has been fetched from it.
"""
