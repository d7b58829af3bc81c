"""The embedding, a layer and the loss, operator by operator as transformers runs them."""

from collections.abc import Sequence

from perfcore.costmodel.counts.fusion import builtin_softmax
from perfcore.llm.blocks import Experts, GroupedAttention, LatentAttention, Matrix, Mlp
from perfcore.llm.model import Layer, Model
from perfcore.llm.training.adapters import apart
from perfcore.llm.training.mixers import Mixers
from perfcore.llm.training.tape import FP32, Shape, Tensor

_MLP = "MLP activation"


class Network(Mixers):
    def _activate(self, x: Tensor) -> Tensor:
        """The GeLUs are written out in Python, and every product in them saves its factors."""
        self.operator = _MLP
        if self.style.activation not in ("gelu_new", "gelu_fast"):
            return self.unary(x)
        half = self.scale(x)
        if self.style.activation == "gelu_new":
            inner = self.scale(self.add(x, self.scale(self.power(x))))
        else:
            inner = self.multiply(self.scale(x), self.shift(self.multiply(self.scale(x), x)))
        return self.multiply(half, self.shift(self.unary(inner, saves_output=True)))

    def _gate(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.style.activation != "clamped_swiglu":
            return self.multiply(self._activate(gate), up)
        gate, up = self.unary(gate), self.unary(up)
        swish = self.multiply(gate, self.unary(self.scale(gate), saves_output=True))
        return self.multiply(self.shift(up), swish)

    def _mlp(self, x: Tensor, matrices: Sequence[Matrix], gated: bool) -> Tensor:
        *ups, down = matrices
        self.operator = _MLP
        if not gated:
            return self.linear(self._activate(self.linear(x, ups[0])), down)
        halves = [self.linear(x, up) for up in ups]
        if len(halves) == 1:
            halves = self.split(halves[0], [halves[0].elements // 2] * 2)
        return self.linear(self._gate(*halves), down)

    def _dense(self, x: Tensor, block: Mlp) -> Tensor:
        return self._mlp(x, apart(block, self.style), block.gated)

    def _experts(self, x: Tensor, block: Experts) -> Tensor:
        """Each token is copied out to its experts, which run as one grouped product."""
        router, up, down = apart(block, self.style)[:3]
        self.operator = "expert routing"
        scores = self.linear(x, router)
        shares = self.softmax(self.cast(scores, FP32), block.count)
        shares = self.reduce(shares, self.seq * block.per_token)
        shares = shares if self.style.fp32_routing else self.cast(shares, scores.size)
        around = [matrix for matrix in block.extra if matrix.outputs > 1]  # a narrower stream
        narrow = self.linear(x, around[0]) if around else x
        y = self._mlp(self.copy(narrow, times=block.per_token), (up, down), block.expert.gated)
        self.operator = "expert routing"
        y = self.fused([y], y.like(), [y], opaque=False)  # back into the tokens' order
        y = self.cast(self.reduce(self.multiply(y, shares), narrow.elements), x.size)
        if around:
            y = self.linear(y, around[1])
        if block.shared and block.shared.hidden:
            shared = self._dense(x, block.shared)
            for gate in (matrix for matrix in block.extra if matrix.outputs == 1):
                shared = self.multiply(shared, self.unary(self.linear(x, gate), saves_output=True))
            y = self.add(y, shared)
        return y

    def _rejoin(self, x: Tensor, branch: Tensor, layer: Layer, width: int) -> Tensor:
        if layer.norms == 4:
            branch = self.norm(branch, width)
        self.operator = "norms and residuals"
        self.residuals.add(y := self.add(x, self.dropout(branch, self.style.residual_dropout)))
        return y

    def layer(self, x: Tensor, layer: Layer, width: int) -> Tensor:
        y, normed = x, self.norm(x, width)
        if mixer := layer.mixer:
            if isinstance(mixer, GroupedAttention):
                mixed = self.grouped_attention(normed, mixer)
            elif isinstance(mixer, LatentAttention):
                mixed = self.latent_attention(normed, mixer)
            else:
                mixed = self.recurrence(normed, mixer)
            self.hold(normed)
            y = self._rejoin(x, mixed, layer, width)
        if mlp := layer.mlp:
            if mixer and layer.norms > 1:
                normed = self.norm(x if self.style.parallel else y, width)
            fed = self._dense(normed, mlp) if isinstance(mlp, Mlp) else self._experts(normed, mlp)
            self.hold(normed)
            y = self._rejoin(y, fed, layer, width)
        return y

    def embedding(self, model: Model) -> Tensor:
        """A table's gradient is dense. If tied, it is added to the one that the logits left."""
        self.operator = "embedding"
        table = self.weight(model.vocabulary * model.width)
        if model.tied:
            self.weights.pop()  # the loss counts it
        x = self.launch(Tensor(self.seq * model.width, table.size))

        def add_to_tied(grad: Tensor) -> list[Tensor]:
            own = self.launch(table.gradient(), grad)
            self.launch(own, own, table)
            # Without autocast the earlier gradient is a transposed view, so the sum is a third.
            if self.weight_size == self.matmul_size and not self.setup.fused_loss:
                self.hold(own, self.receive(table.gradient()))
            return []

        # Checkpoints keep the layers' arguments, among them a mask for each kind of attention.
        # Compiled code makes such masks for fused attention too, and saves them.
        kept = self.setup.checkpointing if self.eager else self.setup.compiled
        size = table.size if self.eager else self.matmul_size
        kinds = {block.window for block in model.attentions} if kept else ()
        masks = [self.launch(Tensor(self.seq**2, size)) for _ in kinds]
        if not self.varies(table):
            self.record([], [x], lambda grad: [], masks)
        elif model.tied:
            self.record([], [x], add_to_tied, masks)
        else:
            self.record([table], [x], lambda grad: [self.launch(table.gradient(), grad)], masks)
        if model.learned_positions:
            positions = self.weight(model.learned_positions * model.width)
            x = self.fused([x, positions], x.like(), [])
        if self.style.scales_embedding:
            x = self.scale(x)
        return self.dropout(x, self.style.embedding_dropout)

    def _returned(self, logits: Tensor) -> Tensor:
        """The compiled model returns its logits too, and is given zeros as their gradient."""

        def backward(grad: Tensor) -> list[Tensor]:
            return [self.launch(logits.gradient(), grad, self.launch(logits.like(), opaque=True))]

        self.record([logits], [returned := logits.view(logits.elements)], backward)
        return returned

    def loss(self, x: Tensor, model: Model) -> Tensor:
        """Cross-entropy in fp32 on every position's logits."""
        logits = self.linear(self.norm(x, model.width), model.head, "logits")
        self.operator = "loss"
        if self.style.caps_logits:
            logits = self.soft_cap(logits)
        if self.setup.compiled:
            logits = self._returned(logits)
        wide = self.cast(logits, FP32)
        log_shares = self.softmax(wide, model.vocabulary, log=True)
        loss = self.reduce(log_shares, 1)
        if self.setup.compiled:
            return loss
        self.events[-1] = self.events[-1]._replace(reads=())  # it reads only the labels' entries
        self.hold(logits, wide)
        return loss

    def fused_loss(self, x: Tensor, model: Model, rows: int) -> Tensor:
        """The logits of `rows` tokens at a time, with their gradients in the forward pass.

        One chunk's kernels stand for all. The softmax stays as narrow as the logits.
        """
        x, size = self.norm(x, model.width), self.matmul_size
        self.operator = "autocast copies"
        weight = self.cast(self.weight(model.vocabulary * model.width), size)
        x = self.cast(x, size)
        self.operator = "loss"
        inputs = [each for each in (x, weight) if self.varies(each)]
        sums = [self.launch(each.gradient(), opaque=True) for each in inputs]
        logits = Tensor(rows * model.vocabulary, size, "chunk")

        def product(out: Tensor, *reads: Tensor, mnk: tuple[int, int, int], along: str) -> None:
            self.operator = "logits GEMM"
            gemm = self.gemm(*mnk, size, "nt" if out is logits else "nn")
            self.launch(
                out, *reads, flops=2 * mnk[0] * mnk[1] * mnk[2], shape=Shape(gemm, (along,))
            )
            self.operator = "loss"

        product(logits, weight, mnk=(rows, model.vocabulary, model.width), along="m")
        caps = self.style.caps_logits  # tanh, in place, and then its slope
        for _ in range(2 * caps):
            self.launch(logits, logits, opaque=True)
        capped = self.launch(logits.like(), logits, opaque=True) if caps else logits
        softmax = Shape(builtin_softmax(logits.elements, model.vocabulary), ("elements",))
        shares = self.launch(logits.like(), *[capped] * 3, shape=softmax, opaque=True)
        for _ in range(2 * caps):
            self.launch(shares, shares, logits, opaque=True)
        product(sums[0], shares, weight, mnk=(rows, model.width, model.vocabulary), along="m")
        if sums[1:]:
            product(sums[1], shares, mnk=(model.vocabulary, model.width, rows), along="k")
        loss = self.launch(Tensor(1, FP32), x.view(1), opaque=True)
        self.record(inputs, [loss], lambda _: [self.launch(s, s, opaque=True) for s in sums], sums)
        return loss
