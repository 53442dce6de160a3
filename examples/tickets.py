"""Write tickets.csv and new-tickets.csv: made-up support tickets, each with one of six labels.

The phrasings are model-written, and none of them is in both files.
"""

import csv
import random
from pathlib import Path

PHRASINGS = {
    "billing": [
        "I was charged twice for the {item}",
        "the invoice for my {item} shows the wrong amount",
        "there is an extra fee on my bill for the {item}",
        "my card was declined when I paid for the {item}",
        "could you send a receipt with the tax for the {item}",
        "the discount code was not taken off the price of the {item}",
        "you took more money for the {item} than the site said",
        "my bank statement lists a payment for a {item} that I cannot explain",
    ],
    "delivery": [
        "my {item} has still not arrived",
        "the tracking page for my {item} has not changed in a week",
        "the courier left the {item} at the wrong house",
        "when will the {item} be shipped",
        "can the parcel with my {item} go to another address",
        "the driver never rang, and took the {item} back to the depot",
        "I ordered a {item} three weeks ago and am still waiting",
        "the package with the {item} seems to be lost in the post",
    ],
    "return": [
        "I want to send the {item} back",
        "how do I get a return label for the {item}",
        "I changed my mind about the {item} and would like a refund",
        "can I swap the {item} for another size",
        "the {item} is not what I hoped for, so please take it back",
        "I got the {item} as a gift and do not need it",
        "is it too late to give the {item} back",
        "I would like to exchange the {item}, as I dislike its colour",
    ],
    "defect": [
        "the {item} stopped working after two days",
        "there is a crack in the {item}",
        "my {item} will not turn on",
        "the {item} makes a loud grinding noise",
        "a part of the {item} fell off",
        "the {item} gets very hot and smells burnt",
        "something is broken inside my new {item}",
        "the buttons on the {item} do nothing",
    ],
    "account": [
        "I forgot my password and cannot order the {item}",
        "my login fails when I try to review the {item}",
        "please change the email on the profile that bought the {item}",
        "my account was locked after I looked at a {item}",
        "the code for signing in never comes, so I cannot see my {item}",
        "delete my profile and my data, including the {item} on my list",
        "the site no longer knows my user name since I got the {item}",
        "someone else has logged in as me and looked at a {item}",
    ],
    "question": [
        "does the {item} come in blue",
        "how much does the {item} weigh",
        "is the {item} safe for children",
        "what is the {item} made of",
        "will you have a larger {item} in stock soon",
        "which {item} would you recommend for a beginner",
        "can the {item} be used outdoors",
        "what are the dimensions of the {item}",
    ],
}
ITEMS = ["kettle", "lamp", "printer", "fan", "radio", "toaster", "drill", "camera", "heater"]
OPENINGS = ["", "Hello, ", "Hi there, ", "Good morning, ", "Sorry to bother you, but "]
CLOSINGS = [".", ". Thanks!", ". Please help.", ". Let me know."]


def main() -> None:
    rng = random.Random(0)
    for name, some in (("tickets.csv", slice(6)), ("new-tickets.csv", slice(6, 8))):
        rows = [
            [rng.choice(OPENINGS) + phrasing.format(item=item) + rng.choice(CLOSINGS), label]
            for label, phrasings in PHRASINGS.items()
            for phrasing in phrasings[some]
            for item in ITEMS
        ]
        with Path(name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["text", "label"], *rng.sample(rows, len(rows))])
        print(f"Wrote {len(rows)} tickets to {name}")


if __name__ == "__main__":
    main()
