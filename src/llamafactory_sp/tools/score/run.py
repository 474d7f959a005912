"""One job of `score`, from the options to the last line. All that can be refused is, before the weights load."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.loader import Order, ShardDataset, ShardLoader
from llamafactory_sp.data.stream.ahead import read_ahead
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, counted
from llamafactory_sp.models.checks.teacher import fit_to_teacher
from llamafactory_sp.models.loading.description import describe_model
from llamafactory_sp.tools.score.feed import Feed, Received, read_windows
from llamafactory_sp.tools.score.lines import LineFormat, Scores
from llamafactory_sp.tools.score.model import NO_DATA, load_for_scoring, point_out_trained_weights, scoring_job
from llamafactory_sp.tools.score.output import Output, holding_output
from llamafactory_sp.tools.score.progress import Progress
from llamafactory_sp.tools.score.rows import Corpus
from llamafactory_sp.tools.score.settings import settings_of
from llamafactory_sp.tools.score.windows import WindowDealer
from llamafactory_sp.tools.score.writer import Writer, writing
from llamafactory_sp.training.evaluation import ScoredShard, score_shard
from llamafactory_sp.training.feeding import Feeder
from llamafactory_sp.training.reporting.out_of_memory import advising_on_memory
from llamafactory_sp.training.setup.layout import Layout, lay_out
from llamafactory_sp.training.stages import STAGES

logger = logging.getLogger(__name__)


def score(options: Options, path: Path, *, per_token: bool = False) -> None:
    """Write a line to `path` for each row of the data that has none there yet. All ranks call this together."""
    with scoring_job(options) as (model_options, world), ExitStack() as stack:
        _ScoringJob(options, model_options, world, stack, per_token=per_token).run(path)


class _ScoringJob:
    """Only the first rank has the data, the output and the writer. All ranks call each method together."""

    def __init__(
        self, options: Options, model_options: Options, world: World, stack: ExitStack, *, per_token: bool
    ) -> None:
        """`options` are the config's, and say what the rows are. `model_options` come from `scoring_job`."""
        self._options = options
        self._model_options = model_options
        self._world = world
        self._stack = stack
        self._per_token = per_token

    def run(self, path: Path) -> None:
        options = self._options
        world = self._world
        output = Output(path)
        corpus = None
        expected_rows = 0
        with world.together():
            description = describe_model(options.model, options.data, options.lora, STAGES[options.run.stage])
            description = fit_to_teacher(description, options)
            STAGES[self._model_options.run.stage].check(self._model_options, description)
            if world.rank == 0:
                output = self._stack.enter_context(holding_output(path))
                corpus = Corpus(options, description.tokenisation._replace(day=output.day))
                _check_apart(corpus, path)
                expected_rows = corpus.expected_rows()
                point_out_trained_weights(options)
        settings = settings_of(self._model_options, description, world, per_token=self._per_token)
        with world.together():
            output = output.with_settings(settings)
        layout = lay_out(description, self._model_options, world)

        messages = None
        if corpus:
            if output.position.rows:
                logger.info("Continuing after the %s in %s.", counted(output.position.rows, "line"), path)
            windows = read_windows(corpus, WindowDealer(layout, options.data.cutoff_len), output)
            messages = self._stack.enter_context(read_ahead(windows))
        feed = Feed(messages, world)
        first_warnings = feed.warnings
        for warning in (*description.tokenisation.notices, *first_warnings):
            logger.warning("%s", warning)

        writer = self._start_writer(output, layout)
        if not feed.is_empty:
            self._score_windows(feed, writer, layout, output.position.rows, expected_rows)
        with world.together():
            if writer:
                output = writer.wait()
        for warning in feed.warnings:
            if warning not in first_warnings:
                logger.warning("%s", warning)
        logger.info("%s has a line for each of the %s.", path, counted(output.position.rows, "row"))

    def _start_writer(self, output: Output, layout: Layout) -> Writer | None:
        tokenisation = layout.description.tokenisation
        writer = None
        with self._world.together():
            if self._world.rank == 0:
                line_format = LineFormat(
                    ["loss", "divergence"] if layout.support.teacher else ["loss"],
                    tokenisation.tokenizer,
                    takes_pairs=tokenisation.stage.takes_pairs,
                    per_token=self._per_token,
                )
                writer = self._stack.enter_context(writing(output, line_format))
        return writer

    def _score_windows(self, feed: Feed, writer: Writer | None, layout: Layout, done: int, expected: int) -> None:
        options = self._model_options
        world = self._world
        feeder = Feeder(world)
        with advising_on_memory(options, layout, NO_DATA, feeder.shards_in_work):
            objective = STAGES[options.run.stage].objective(options, layout, NO_DATA, None)
            prepared = load_for_scoring(options, layout, objective)
            progress = self._stack.enter_context(closing(Progress(done, expected, layout.arguments)))
            dataset = ShardDataset(None, "eval", layout.builder, world.rank)
            order = Order(lambda _: feed.requests(), length=0)  # nothing asks for the length
            scored: list[ScoredShard] = []
            own_tokens = 0
            own_computed_tokens = 0
            for loaded in ShardLoader(dataset, order, layout.arguments):
                if loaded is None:  # the end of a window, and the only time at which the host waits for the device
                    received = feed.received.popleft()
                    self._hand_in(received, scored, writer)
                    scored = []
                    done = received.window.end.rows
                    progress.advance_to(done)
                    continue
                (shard,) = feeder.agree_on([loaded])
                scored.append(score_shard(shard, prepared, objective, layout))
                own_tokens += shard.trained_tokens
                own_computed_tokens += int(shard.is_real.sum())
                window = feed.received[0].window
                progress.advance_to(done + (window.end.rows - done) * (len(scored) - 1) // len(window.shares))
        tokens, computed_tokens = world.sum(own_tokens, own_computed_tokens)
        logger.info("%s", f"The model computed {computed_tokens:,.0f} tokens for rows of {tokens:,.0f} tokens.")

    def _hand_in(self, received: Received, scored: list[ScoredShard], writer: Writer | None) -> None:
        """Send a window's scores to the first rank, which has its lines written while the next window runs."""
        own_parts = []
        for scored_shard, sequences in zip(scored, received.sequences, strict=True):
            own_parts.append(Scores.of(scored_shard.labels(), sequences, per_token=self._per_token))
        parts_by_rank = self._world.collect(own_parts)
        with self._world.together():
            if writer:
                writer.write(received.window, [part for parts in parts_by_rank for part in parts])


def _check_apart(corpus: Corpus, path: Path) -> None:
    name = corpus.dataset_with(path)
    if name:
        raise UserError(f"--output {path} would be read as a part of the dataset {name}. Choose a place outside it.")
