"""Steps that several ops share: the kernels that each step launches, and their tile shapes.

The shapes were the fastest on an H100, both on the whole GPU and on 8 of its multiprocessors.
"""
