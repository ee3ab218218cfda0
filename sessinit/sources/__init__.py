"""Weight files: locating, recognising, reading and writing them. Knows nothing of models.

`locate` finds the file that a path means, `sniff` tells its format, and that format's reader in `registry` fills a
`Source`. The readers are in `tensorflow`, `keras`, `python`, `exported`, `saves` and `safetensors`. Each describes its
entries as `tensors` over `spans` of `files`, and reads no value. `writers` writes three of the formats.
"""
