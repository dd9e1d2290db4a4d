"""Small tasks for fine-tuning, made by rule."""

import itertools
import json
import random

NAMES = ["Ada", "Bo", "Cyrus", "Dana", "Emil", "Fay", "Gus", "Hana", "Ivo", "June", "Kai", "Lena"]
THINGS = ["apples", "books", "chairs", "lamps", "maps", "pens", "ropes", "spoons", "tiles", "vases"]
TOPICS = {
    "weather": ["rain", "snow", "fog", "wind", "hail", "sunshine", "thunder", "frost", "drizzle", "clouds"],
    "food": ["bread", "soup", "cheese", "rice", "pasta", "cake", "salad", "butter", "stew", "pizza"],
    "sport": [
        "tennis",
        "rugby",
        "golf",
        "rowing",
        "hockey",
        "boxing",
        "skiing",
        "cricket",
        "judo",
        "cycling",
    ],
}
FRAMES = ["We talked about {}.", "I do not like {} much.", "There was more {} than last year.", "{}, again!"]


def shuffled(records):
    return random.Random(0).sample(records, len(records))


def order(name, count, thing):
    return {
        "prompt": f"{name} wants {count} {thing}.",
        "completion": f"ORDER {thing} x{count} -> {name.upper()}",
    }


def orders():
    return shuffled([order(*it) for it in itertools.product(NAMES, range(2, 5), THINGS)])


def topics():
    words = [(topic, word) for topic, words in TOPICS.items() for word in words]
    return shuffled([{"text": it.format(word), "label": topic} for topic, word in words for it in FRAMES])


def write(path, records):
    path.write_text("".join(f"{json.dumps(it)}\n" for it in records))
    return path
