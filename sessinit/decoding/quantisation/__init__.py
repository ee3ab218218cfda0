"""Quantised weights. A file holds small numbers, called codes, with the scales to multiply them by.

`schemes` lists what is decoded and what is refused, and `keras_modes` and `torch_scales` hold the decoders.
`quantising` goes the other way, for a layer that is quantised itself.
"""
