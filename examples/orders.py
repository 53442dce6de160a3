"""Write orders.csv and new-orders.csv: sentences, each with the same order as JSON.

They are the data of docs/fine-tuning.md. No order is in both files.
"""

import csv
import itertools
import json
import random
from pathlib import Path

COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "ten": 10, "a dozen": 12}
COLOURS = ["red", "blue", "green", "white", "black", "yellow"]
ITEMS = ["mug", "chair", "lamp", "towel", "kite", "pillow", "basket", "candle"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Porto", "Quebec", "Nairobi", "Delhi"]
SENTENCES = [
    "Please send {count} {colour} {item}s to {city}.",
    "Our shop in {city} needs {count} {item}s, all {colour}.",
    "Could we get {count} {item}s in {colour}? We are in {city}.",
    "{city} has run out of {colour} {item}s, so ship {count}.",
]


def main() -> None:
    rng, rows = random.Random(0), []
    orders = list(itertools.product(COUNTS, COLOURS, ITEMS, CITIES))
    for count, colour, item, city in rng.sample(orders, 400):
        sentence = rng.choice(SENTENCES).format(count=count, colour=colour, item=item, city=city)
        order = {"item": item, "colour": colour, "count": COUNTS[count], "city": city}
        rows.append([sentence, json.dumps(order)])
    for name, some in (("orders.csv", rows[:300]), ("new-orders.csv", rows[300:])):
        with Path(name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["sentence", "json"], *some])
        print(f"Wrote {len(some)} orders to {name}")


if __name__ == "__main__":
    main()
