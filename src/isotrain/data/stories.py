"""The built-in text: short tales from a seeded grammar.

Each tale keeps its own names, place and object, so there is more to learn than spelling.
"""

import random
import re

CAST = {
    "hero": "Ada|Bruno|Clara|Dmitri|Elif|Farid|Greta|Hugo|Ines|Jonas|Keiko|Lena|Milo|Nadia|Otto",
    "trade": "baker|weaver|sailor|potter|gardener|clockmaker|shepherd|painter|miller|beekeeper",
    "animal": "fox|heron|badger|otter|raven|hare|goat|owl|tortoise|cat",
    "thing": "lantern|compass|kettle|fiddle|key|map|bell|basket|ring|hat",
    "home": "harbour|mill|orchard|market|lighthouse|river|chapel|meadow",
    "place": "forest|mountain|marsh|island|valley|tower|cave|bridge",
}
WORDS = {
    "kind": "patient|curious|cheerful|stubborn|gentle|quiet|clever|sleepy",
    "look": "silver|little|wooden|golden|crooked|blue|heavy|old",
    "time": "One morning|One evening|One winter|At dawn|After the storm|On market day",
    "went": "walked|hurried|wandered|climbed|rode|marched",
    "said": "said|whispered|called|sighed|laughed",
    "food": "bread|honey|apples|cheese|soup|plums",
    "spot": "under a stone|behind a wall|in the tall grass|beside the well|among the roots",
    "sky": "The rain fell|The wind rose|The moon came out|The snow fell|The fog lifted",
}
PLOT = [
    (
        "There was once a <kind> <trade> named <hero>, who lived by the <home>.",
        "<hero> the <trade> had a small house near the <home>.",
        "Down by the <home> lived <hero>, a <kind> <trade>.",
    ),
    (
        "<time>, <hero> could not find the <look> <thing>.",
        "<time>, the wind carried the <thing> away.",
        "<time>, <hero> woke up and the <thing> was gone.",
    ),
    (
        "So <hero> packed some <food> and <went> to the <place>.",
        "<sky>, and <hero> <went> all the way to the <place>.",
    ),
    ("\nThere sat a <kind> <animal>.", "\nOn the road stood a <kind> <animal>."),
    (
        '"Have you seen my <thing>?" <said> <hero>.',
        '"I have lost my <thing>," <said> the <trade>.',
    ),
    (
        '"Give me your <food>, and I will help you," <said> the <animal>.',
        '"Look <spot>," <said> the <animal>.',
        '"Follow me, for I know the <place> well," <said> the <animal>.',
    ),
    (
        "\nThey found the <thing> <spot>.",
        "\n<sky>, and there was the <thing>, <spot>.",
    ),
    (
        "Then <hero> and the <animal> <went> back to the <home> together.",
        "From that day on, the <animal> came to the <home> for <food>.",
        "<hero> thanked the <animal>, and never lost the <thing> again.",
    ),
]


def stories(count: int = 800) -> str:
    rng = random.Random(0)
    words = {name: options.split("|") for name, options in WORDS.items()}

    def tale() -> str:
        cast = {name: rng.choice(options.split("|")) for name, options in CAST.items()}
        plot = " ".join(map(rng.choice, PLOT)).replace(" \n", "\n")
        text = re.sub(r"<(\w+)>", lambda at: cast.get(at[1]) or rng.choice(words[at[1]]), plot)
        return f"{cast['hero']} and the {cast['animal']}\n\n{text}\n"

    return "\n".join(tale() for _ in range(count))
