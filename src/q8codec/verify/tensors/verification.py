"""The former name, until together.py takes the new one."""

from q8codec.verify.tensors.check import TensorCheck

Verification = TensorCheck
