"""The kernels' sources, and their compiler.

Each public function here takes a target and a few constants, and returns a kernel to compile. No
kernel knows a shape: sizes arrive at run time, in the records of `records` and `arguments`.
"""
