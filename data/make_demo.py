"""Writes the text demos: a made-up harbour's logs, short and long, with questions answered in one fixed style."""

import json
import random
from pathlib import Path

SHIPS = ["Alder", "Bittern", "Curlew", "Dunlin", "Egret", "Fulmar", "Gannet", "Heron", "Ibis", "Jackdaw", "Kestrel"]
KINDS = ["Northern", "Little", "Grey", "Royal", "Swift", "Silver"]
CARGOES = ["salt", "timber", "wool", "barley", "slate", "rope", "apples", "copper", "tea", "glass"]
PORTS = ["Oban", "Cork", "Bergen", "Brest", "Vigo", "Gdansk", "Leith", "Ostend"]


def conversation(rng: random.Random, entries: int, questions: int) -> dict:
    names = rng.sample([f"{kind} {ship}" for kind in KINDS for ship in SHIPS], entries)
    log = [(name, rng.choice(PORTS), rng.randint(2, 90), rng.choice(CARGOES)) for name in names]
    text = "\n".join(
        f"Day {day}: the {name} came in from {port} and unloaded {crates} crates of {cargo}."
        for day, (name, port, crates, cargo) in enumerate(log, 1)
    )
    messages = []
    for index in rng.sample(range(entries), questions):
        name, port, crates, cargo = log[index]
        opening = "" if messages else f"Harbour log:\n{text}\n\n"
        messages += [
            {"role": "user", "content": f"{opening}Report on the {name}."},
            {"role": "assistant", "content": f"{name} | day {index + 1} | from {port} | {cargo} x {crates}"},
        ]
    return {"messages": messages}


def pair(rng: random.Random) -> dict:
    question, answer = conversation(rng, rng.randint(2, 6), 1)["messages"]
    wrong_day = answer["content"].replace("day ", "day 1")
    return {"messages": [question], "chosen": answer, "rejected": answer | {"content": wrong_day}}


def write(name: str, rows: list[dict]) -> None:
    Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    rng = random.Random(0)
    rows = [conversation(rng, rng.randint(40, 56), 4) for _ in range(9)]
    rows += [conversation(rng, rng.randint(2, 6), 2) for _ in range(60)]
    rng.shuffle(rows)
    write("demo.jsonl", rows)
    write("demo_pairs.jsonl", [pair(rng) for _ in range(12)])
