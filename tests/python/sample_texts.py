"""Texts on which tokenizers are compared. OMNIQ_TEXT_BYTES sets how long the mixed text is."""

import os
import random
import unicodedata
from pathlib import Path

AWKWARD = [
    "",
    " ",
    "The quick brown fox jumps over the lazy dog, and then the other dogs.",
    "  leading, inner    and trailing spaces   ",
    "one\r\ntwo\rthree\n\n\n \n\tfour \t\n",
    "I'm sure they'Re saying it'S what we'll've DON'T, it'ſ ''s",
    "1 12 123 1234 1234567 3.14159 ١٢٣٤ ²³ ½ Ⅷ ①",
    "def f(x):\n    return {x[0]: x**2 + $y} # ~`|^",
    "e\u0301 é a\u0323\u0307 a\u0307\u0323 \u0301 \u212b \u0958 \u0344 \u1100\u1161\u11a8 \uac00\u11a7 ﬁ",
    "中文、日本語のテキスト。한국어 ไทย हिन्दी العربية Ελληνικά ПРИВЕТ мир",
    "👩\u200d👩\u200d👧 🇩🇪 ❤\ufe0f 👍🏽 \U0010ffff \ufffd \ufeff",
    "nul\0byte \x1c\x1f\x7f a\x85b\xa0c\xadd\u180ee\u2028f\u3000g\u200bh \x0b\x0c",
    "<s>Hello</s> <s> world </s><unk><|endoftext|> <|im_start|>user\n<|im_end|><|endoftext",
    "▁already▁▁marked ▁ <0x41> Ġ Ċ",
]
# The libraries know different versions of Unicode, so random text keeps to old characters whose category has stayed.
OLD_CHARACTERS = [
    c
    for c in map(chr, range(0x20000))
    if unicodedata.ucd_3_2_0.category(c) == unicodedata.category(c) not in ("Cn", "Cs", "Co")
]


def random_texts(fragments, count=150):
    generator = random.Random(1)
    return ["".join(generator.choices(fragments, k=generator.randrange(1, 30))) for _ in range(count)]


TEXTS = [
    *AWKWARD,
    *random_texts(list("".join(AWKWARD))),
    *random_texts(" ".join(AWKWARD).split(" ") + [" "] * 60 + ["\n"] * 10),
    *random_texts(OLD_CHARACTERS),
]
BUILT_IN_LINES = [
    line
    for path in sorted((Path(__file__).resolve().parents[2] / "calib_data/text").glob("*.txt"))
    for line in path.read_text(encoding="utf-8").splitlines(keepends=True)
]


def mixed_text(extras):
    """Prose, code and many languages, broken up by awkward text, random Unicode and `extras`."""
    generator = random.Random(2)
    size = int(os.environ.get("OMNIQ_TEXT_BYTES", 40_000))
    parts = []
    while size > 0:
        line = generator.choice(BUILT_IN_LINES)
        noise = "".join(generator.choices(OLD_CHARACTERS, k=generator.randrange(8)))
        insert = generator.choice([noise, noise, generator.choice(AWKWARD), generator.choice(extras), ""])
        cut = generator.randrange(len(line))
        parts.append(line[:cut] + insert + line[cut:])
        size -= len(parts[-1].encode())
    return "".join(parts)
