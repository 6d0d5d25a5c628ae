"""Renders a chat template as transformers does. A program of its own, so that it can be stopped.

Its input is JSON: the template and its variables. It prints the text in UTF-8.
"""

import json
import sys

from q8codec.llama_cpp.templates import environment

if __name__ == "__main__":
    template, variables = json.load(sys.stdin)
    sys.stdout.buffer.write(environment().from_string(template).render(variables).encode())
