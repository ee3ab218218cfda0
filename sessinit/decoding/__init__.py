"""Stored values that are not the layer's weight. Each is converted where the file tells how, or else refused.

The planner calls three modules in turn:

1. `decode` turns codes (`quantisation`) and old layouts (`old_kernels`, `recurrent_cells`) into weights, and refuses a
   load whose `unused_entries` show an encoding that is not decoded.
2. `lora` copies or merges LoRA factors.
3. `conversion_options` applies `ema`, `layout` and `transform`. `layouts` chooses how a matrix or a kernel is turned.
"""
