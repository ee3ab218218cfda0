"""The saves that `AutoResume.fit` writes: two safetensors files, and a JSON marker that is written last.

A save is complete when its marker exists. Version 1 never changes; docs/resuming.md describes it.
"""
