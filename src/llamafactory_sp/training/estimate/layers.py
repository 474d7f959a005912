"""The sizes of one decoder layer and of its parts."""

from typing import NamedTuple

from llamafactory_sp.attention.indexed.interface import IndexedSpec
from llamafactory_sp.attention.recurrent.selection import RecurrentSpec
from llamafactory_sp.models.fused.hyper_connections import ConnectionKind
from llamafactory_sp.training.estimate.weights import Weights


class Projection(NamedTuple):
    """A linear layer, with its numbers of input and output features."""

    inputs: int
    outputs: int
    is_trained: bool
    rank: int
    """The rank of its LoRA adapter, or 0."""
    is_last: bool
    """Whether it leads back to the residual stream."""
    has_dropout: bool = False
    """Whether dropout comes before its adapter."""

    @property
    def needs_input(self) -> bool:
        """Whether the backward pass needs its input, for the gradient of its weight or of its adapter."""
        return self.is_trained or self.rank > 0

    def multiplications(self, passes: int) -> int:
        """Return the multiplications for one token. A trained matrix takes one more pass, for its own gradient."""
        weight_passes = passes + 1 if self.is_trained else passes
        adapter_values = self.rank * (self.inputs + self.outputs)
        return self.inputs * self.outputs * weight_passes + adapter_values * (passes + 1)


def _frozen(projections: tuple[Projection, ...]) -> tuple[Projection, ...]:
    return tuple(projection._replace(is_trained=False, rank=0) for projection in projections)


class Indexing(NamedTuple):
    """What indexed attention has beside the layer's ordinary projections."""

    spec: IndexedSpec
    indexer: tuple[Projection, ...]
    """These run in the first forward pass alone."""
    folded: Projection | None
    """The expansion of latent keys and values. It multiplies queries and outputs instead, at the same cost."""

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (*self.indexer, self.folded) if self.folded else self.indexer

    def multiplications(self, passes: int) -> int:
        """Return the multiplications of these projections for one token."""
        in_indexer = sum(projection.inputs * projection.outputs for projection in self.indexer)
        return in_indexer + (self.folded.multiplications(passes) if self.folded else 0)


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None
    normed_width: int
    """The width of the queries, keys or latents that go through a norm inside the attention."""
    norms_values: bool
    stores_kv: bool
    """Whether it leaves its keys and values where later layers could reuse them, as Gemma 4 does."""
    gate_width: int
    """The number of gates for its output: one for each value, one for each head, or none."""
    gates_with_queries: bool
    """Whether the queries' projection gives those gates."""
    index_heads: int
    """The heads of an indexer that runs on its stock code, and so scores all pairs of tokens at once."""
    indexing: Indexing | None

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def value_width(self) -> int:
        return self.kv_heads * self.value_dim

    @property
    def stored_width(self) -> int:
        """The width of what `stores_kv` leaves. A latent indexed layer never expands its keys and values."""
        return self.indexing.spec.heads.token_width if self.indexing else self.key_width + self.value_width

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def flops_per_pair(self) -> int:
        """The operations of a forward pass, for a query and a key that it sees."""
        return 2 * (self.query_width + self.output_width)


class Experts(NamedTuple):
    """The routed experts of a layer. Each token goes to `top_k` of the `total`."""

    total: int
    top_k: int
    width: int
    first_width: int
    """The width of the first product's result, which holds the gate too if there is one."""
    matrices: int
    """The number of values in both matrices of all experts."""
    weights: Weights
    has_biases: bool
    is_clamped: bool
    """Whether they clamp both halves of a SwiGLU, which no fused activation does."""
    adapter: int
    """The number of values in the LoRA adapter of all experts, or 0."""
    has_dropout: bool
    """Whether dropout comes before that adapter."""

    @property
    def needs_inputs(self) -> bool:
        """Whether the backward pass needs the products' inputs, for the gradients of the matrices or of the adapter."""
        return self.weights.trained > 0 or self.adapter > 0

    def multiplications(self, passes: int) -> float:
        """Return the multiplications for one token. A trained matrix takes one more pass, for its own gradient."""
        matrix_passes = passes + 1 if self.weights.trained else passes
        return (matrix_passes * self.matrices + (passes + 1) * self.adapter) * self.top_k / self.total


class Connection(NamedTuple):
    """A hyper-connection, which mixes several residual streams into the input of a mixer, an MLP or the head."""

    kind: ConnectionKind
    projections: tuple[Projection, ...]
    is_trained: bool
    """Whether any weight of its own is trained, rather than only adapters."""


class NgramEmbedding(NamedTuple):
    """The embeddings of the last few tokens, which a layer gates, convolves and adds to the streams before all else."""

    weights: Weights
    projections: tuple[Projection, ...]
    taps: int
    is_trained: bool
    """Whether its norms and its convolution are trained."""


class Layer(NamedTuple):
    """A decoder layer. Its mixer is the part that mixes tokens: attention, a recurrence or both."""

    weights: Weights
    norms: int
    gated_norms: int
    """How many of the norms multiply their result by a gate that they compute from it."""
    trains_norms: bool
    connection: Connection | None
    """The hyper-connection before its mixer. Its MLP has one of the same sizes."""
    ngrams: NgramEmbedding | None
    attention: Attention | None
    recurrence: RecurrentSpec | None
    has_bounded_decay: bool
    """Whether its Kimi delta attention computes the decay with a sigmoid."""
    mixer: tuple[Projection, ...]
    """The projections of the attention or the recurrence."""
    mlp: tuple[Projection, ...]
    experts: Experts | None
    has_fusable_mlp: bool
    """Whether its MLP has the parts that the fused activation looks for, and nothing else."""
    has_clamped_mlp: bool
    has_mlp_dropout: bool
    """Whether its MLP has dropout, either the model's own or an adapter's."""
    saves_mlp_result: bool
    """Whether a norm or a hyper-connection saves its MLP's result, so that a recomputation must run all of that."""
    has_backward: bool
    """Whether it or anything before it is trained."""

    def frozen(self) -> "Layer":
        """Return the layer as a reference model runs it: without adapters, and without a backward pass."""
        experts = self.experts
        if experts:
            experts = experts._replace(weights=Weights(frozen=experts.matrices), adapter=0)
        connection = self.connection
        if connection:
            connection = connection._replace(projections=_frozen(connection.projections))
        ngrams = self.ngrams
        if ngrams:
            ngrams = ngrams._replace(projections=_frozen(ngrams.projections))
        return self._replace(
            mixer=_frozen(self.mixer),
            mlp=_frozen(self.mlp),
            experts=experts,
            connection=connection,
            ngrams=ngrams,
            has_backward=False,
        )

    @property
    def stream_projections(self) -> tuple[Projection, ...]:
        """The projections of its n-gram embeddings and of both hyper-connections."""
        in_ngrams = self.ngrams.projections if self.ngrams else ()
        return in_ngrams + (2 * self.connection.projections if self.connection else ())

    @property
    def projections(self) -> tuple[Projection, ...]:
        """All but those of an indexed layer's `Indexing`."""
        return (*self.stream_projections, *self.mixer, *self.mlp)

    @property
    def indexing(self) -> Indexing | None:
        return self.attention.indexing if self.attention else None

    @property
    def passes(self) -> int:
        """The forward pass, and the backward pass if it has one."""
        return 2 if self.has_backward else 1

    @property
    def trained_in_mixer(self) -> int:
        return sum(projection.inputs * projection.outputs for projection in self.mixer if projection.is_trained)

    @property
    def has_gated_mlp(self) -> bool:
        inner = sum(projection.inputs for projection in self.mlp if projection.is_last)
        return sum(projection.outputs for projection in self.mlp if not projection.is_last) >= 2 * inner

    def recomputed_products(self, *, with_mlp: bool = True) -> list[tuple[int, int]]:
        """Return the output width and the inner dimension of each product that a recomputation reaches.

        It stops before the layer's last projection, unless its result is saved.
        """
        projections = list(self.projections)
        if projections and not self.saves_mlp_result and (self.mlp or not self.experts):
            last = max((index for index, projection in enumerate(projections) if projection.is_last), default=-1)
            del projections[last]
        if not with_mlp:
            projections = projections[: len(self.projections) - len(self.mlp)]
        products = [(projection.outputs, projection.inputs) for projection in projections]
        experts = self.experts
        if with_mlp and experts:
            hidden = experts.matrices // experts.total // (experts.first_width + experts.width)
            products.append((experts.top_k * experts.first_width, hidden))
            if self.mlp or self.saves_mlp_result:
                products.append((hidden, experts.top_k * experts.width))
        return products

    @property
    def state_multiplications(self) -> int:
        """A recurrence's multiplications for one token. It decays each state, reads it, adds to it and reads again."""
        spec = self.recurrence
        if not (spec and spec.rule):
            return 0
        return 4 * spec.heads * spec.key_width * spec.value_width
