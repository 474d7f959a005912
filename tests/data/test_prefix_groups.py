"""`group_by_prefix`, against sets of all the starts that a pack holds."""

import random

import numpy as np
import pytest
from PIL import Image

from llamafactory_sp import UserError
from llamafactory_sp.data.batching.packing import Packs, pack_samples
from llamafactory_sp.data.batching.shards import ShardBuilder
from llamafactory_sp.data.samples.sample import Labelled, Sample
from llamafactory_sp.data.samples.trees import join_paths
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.stages import STAGES
from tests.support.balancing import InMemory
from tests.support.data import Prepared, chat, json_lines
from tests.support.templates import A, S, U, row, thinking


class Listed:
    def __init__(self, rows):
        self.rows, self.lengths, self.reads = rows, np.array(list(map(len, rows))), 0

    def __getitem__(self, index):
        self.reads += 1
        return Sample(np.array(self.rows[index]), np.array(self.rows[index]))


def members_of(packs):
    return [packs.members([pack]) for pack in range(len(packs))]


def tokens(draws, count):
    return [draws.randrange(50_000) for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_every_sample_is_in_one_pack_whose_distinct_starts_fit(seed):
    draws, rows = random.Random(seed), [[1]]
    for _ in range(60):
        start = draws.choice(rows)[: draws.choice([draws.randrange(150), 200])]
        rows.append((start + tokens(draws, draws.choice([0, 1, 20, 70])))[:200] or [2])
    packs = Packs.grouped(Listed(rows), capacity := draws.choice([200, 300, 1000]), None)
    assert sorted(packs.members(list(range(len(packs))))) == list(range(len(rows)))
    for members, length in zip(members_of(packs), packs.lengths, strict=True):
        starts = {tuple(rows[one][: at + 1]) for one in members for at in range(len(rows[one]))}
        assert len(starts) <= length <= capacity
    assert packs.lengths.sum() < 0.7 * sum(map(len, rows))


def test_the_questions_about_a_document_stay_together_under_a_long_system_prompt():
    draws = random.Random(0)
    system, documents = tokens(draws, 1000), [tokens(draws, 100) for _ in range(6)]
    rows = [system + documents[number % 6] + tokens(draws, 40) for number in range(30)]
    packs = Packs.grouped(Listed(rows), 1000 + 2 * (100 + 5 * 40) + 150, None)
    assert packs.lengths.tolist() == [1600] * 3
    assert [len({member % 6 for member in members}) for members in members_of(packs)] == [2] * 3


@pytest.mark.parametrize("start", [100, 1000])
def test_short_branches_of_a_recurrent_model_take_the_room_of_their_states_or_copies(start):
    draws = random.Random(0)
    document = tokens(draws, start)
    packs = Packs.grouped(Listed([document + tokens(draws, 3) for _ in range(200)]), 4000, None, state_cost=200)
    planner = Planner(size=1, crossover=10**6, state_cost=200)
    for count in map(len, members_of(packs)):
        plan = planner.plan([start] + [3] * count, [None] + [0] * count)
        num_branches = sum(chain.depth for strand in plan.strands for chain in strand.chains)
        assert num_branches == (count - 1 if start > 200 else 0)
        assert sum(plan.lengths) + 200 * num_branches <= 4000
    assert len(packs) == {100: 6, 1000: 14}[start]


@pytest.mark.parametrize("option", ["packing", "group_by_prefix"])
def test_packs_of_trees_leave_room_for_the_short_starts_that_a_recurrent_model_copies(option):
    draws = random.Random(0)
    trees = InMemory()
    for _ in range(20):
        history = tokens(draws, 120)
        paths = [[*history[:end], 50_000] for end in range(20, 121, 20)]
        tree = join_paths((Labelled(path, path, len(path)) for path in paths), None)
        trees.append(Sample(np.array(tree.input_ids), np.array(tree.labels), tree=tree.tree))
    options = parse_options({"split_turns": True, "cutoff_len": 1000, option: True}).data
    packs = pack_samples(trees, Tokenisation(None, None, STAGES["sft"], None, state_cost=200), options)
    builder = ShardBuilder(planner=Planner(size=1, crossover=10**6, state_cost=200))
    computed = [builder.plan([trees[member] for member in members]).computed_tokens for members in members_of(packs)]
    assert computed == [2 * sum(map(len, paths))] * 10


def test_samples_that_share_only_a_header_pack_as_they_would_without_it():
    draws = random.Random(0)
    samples = Listed([[1, 2, 3, *tokens(draws, draws.randrange(1, 90))] for _ in range(200)])
    assert members_of(Packs.grouped(samples, 256, None)) == members_of(Packs.fitted(samples, 256))


@pytest.mark.parametrize("direction", [1, -1])
def test_sorted_rows_that_fork_at_every_depth_are_read_only_a_few_times(direction):
    draws = random.Random(0)
    history = tokens(draws, 33 * 200)
    samples = Listed([history[: 33 * turn] + tokens(draws, 40) for turn in range(1, 201)][::direction])
    assert Packs.grouped(samples, 2**20, None).lengths.tolist() == [len(history) + 200 * 40]
    assert samples.reads < 200 * np.log2(200)


def test_trees_share_their_system_prompt_and_a_stream_groups_within_its_buffer(prepare):
    turns = (U("2+2?"), A(thinking("add", "4")), U("3*3?"), A(thinking("times", "9")))
    rows = [row(S(letter * 300), U(f"{number}" * 50), *turns[1:]) for number in range(3) for letter in "ab"]
    options = {"template": "qwen3", "split_turns": True, "group_by_prefix": True, "cutoff_len": 900}
    assert members_of(prepare(rows, **options).data.train) == [[0, 2, 4], [1, 3, 5]]
    stream = prepare(rows, streaming=True, disable_shuffling=True, **options).data.train
    assert members_of(stream.preview().packs) == [[0, 2, 4], [1, 3, 5]]


def test_another_image_of_the_same_size_is_not_a_common_start(tiny_model, tmp_path):
    for name in "ab":
        Image.new("RGB", (224, 224)).save(tmp_path / f"{name}.png")
    rows = [chat("<image>" + "?" * 100, "c") | {"images": [f"{name}.png"]} for name in "abab"]
    (tmp_path / "rows.jsonl").write_text(json_lines(rows))
    options = {"model_name_or_path": tiny_model("qwen2_vl", weights=False), "template": "qwen3_vl"}
    options |= {"dataset_dir": tmp_path, "dataset": "rows.jsonl"}
    longest = Prepared(options).data.train.lengths.max()
    grouped = Prepared(options | {"group_by_prefix": True, "cutoff_len": int(longest) + 20})
    assert members_of(grouped.data.train) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("other", [{"share_prefixes": False}, {"stage": "dpo"}, {"stage": "pt"}])
def test_what_it_cannot_go_with_is_refused(other):
    with pytest.raises(UserError, match="group_by_prefix"):
        parse_options({"model_name_or_path": "any", "group_by_prefix": True} | other)
