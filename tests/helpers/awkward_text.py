"""Text that tokenizers disagree on, and seeded mixtures of it."""

import random

FRAGMENTS = [
    "Hello", "hello", "WORLD", "camelCaseWord", "snake_case", "it's", "WE'LL", "they'Re", "'", '"',
    "0", "12", "12345", "3.14159", "1,000,000", "²", "٣٤٥", "½", " ", " ", " ", "  ", "   ", "\n",
    "\n\n", "\r\n", "\t", " \n ", "\u00a0", "\u3000", "\u2028", ".", "...", "?!", "--", "://", "/",
    "_", "#", "##", "$5", "<", ">", "a<b", "{x}", "\\n", "café", "naïve", "straße", "Привет",
    "λόγος", "中文字符", "日本語のテキスト", "مرحبا", "עברית", "🦙", "👩\u200d👩\u200d👧", "©", "—",
    "\ufeff", "\u200b", "\U00020bb7", "def f(x):\n    return x", "https://example.com/a?b=1",
]  # fmt: skip


def mixtures(count, extra=(), *, without=()):
    fragments = [text for text in [*FRAGMENTS, *extra] if text not in without]
    draw = random.Random(0)
    mixed = ["".join(draw.choices(fragments, k=draw.randint(2, 9))) for _ in range(count)]
    return ["", *fragments, *mixed]
