"""Scaled dot-product attention with our dropout.

function.py has the public function and chooses its route. calls.py checks the operands, fused.py brings them into the
kernels' form, and separate.py serves the calls that the kernels do not take.
"""
