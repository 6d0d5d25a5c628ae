"""Tells q8codec that the CPU is a Zen 3, in every Python process that as_avx2.sh starts."""

from llvmlite import binding

binding.get_host_cpu_name = lambda: "znver3"
binding.get_host_cpu_features = lambda: binding.FeatureMap(avx2=True, f16c=True, fma=True)
